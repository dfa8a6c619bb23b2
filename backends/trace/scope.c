#include "backends/trace/scope.h"

#include "backends/trace/tracefs.h"
#include "base/table.h"
#include "base/text.h"
#include "stream/driver_helper.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>

// Limit: levels below a target cgroup. Past it: deeper threads are not traced.
#define LIMIT_TRACE_CGROUP_LEVELS 64U

enum {
  // A thread that starts during a listing is followed only if its creator already was, so the
  // threads are listed again until no new one turns up.
  LISTING_ROUNDS = 4
};

static struct table known_tids;

static void add_thread(struct buffer *fresh, uint64_t tid) {
  if (!tid || table_get(&known_tids, tid))
    return;
  fresh->failed |= table_put(&known_tids, tid, &known_tids) < 0;
  buffer_printf(fresh, "%u\n", (unsigned)tid);
}

static void add_process(struct buffer *fresh, uint32_t pid) {
  struct proc_ids threads;
  int result = proc_ids_open(&threads, pid);
  fresh->failed |= error_is_shortage(result);
  if (result < 0)
    return;
  for (uint32_t tid; (tid = proc_ids_next(&threads));)
    add_thread(fresh, tid);
  proc_ids_close(&threads);
}

static void add_cgroup(struct buffer *fresh, int parent, const char *name, unsigned level) {
  int folder = tracefs_open_file(parent, O_RDONLY | O_DIRECTORY, "%s", name);
  DIR *listing = folder < 0 ? NULL : fdopendir(folder);
  if (!listing) {
    fresh->failed |= error_is_shortage(folder < 0 ? folder : -errno);
    fd_close(&folder);
    return;
  }
  AUTO_BUFFER struct buffer text = {0};
  int result = tracefs_read(folder, &text, "cgroup.threads");
  if (result < 0 && !error_is_shortage(result))
    result = tracefs_read(folder, &text, "tasks");
  AUTO_FREE char *lines = strdup(buffer_text(&text));
  fresh->failed |= error_is_shortage(result) || !lines;
  uint64_t tid;
  for (char *rest = lines, *line; (line = strsep(&rest, "\n"));)
    if (text_to_u64(line, INT32_MAX, &tid) == 0)
      add_thread(fresh, tid);
  for (const struct dirent *entry; level < LIMIT_TRACE_CGROUP_LEVELS && (entry = readdir(listing));)
    if (entry->d_type == DT_DIR && strcmp(entry->d_name, ".") != 0 &&
        strcmp(entry->d_name, "..") != 0)
      add_cgroup(fresh, folder, entry->d_name, level + 1);
  closedir(listing);
}

static void list_new_threads(const struct trace_order *order, int cgroup_fd, struct buffer *fresh) {
  if (order->kind == TARGET_CGROUP)
    add_cgroup(fresh, cgroup_fd, ".", 0);
  for (size_t i = 0; i < order->id_count; i++)
    if (order->ids_are_threads)
      add_thread(fresh, order->ids[i]);
    else
      add_process(fresh, order->ids[i]);
}

int scope_apply(const struct trace_order *order, int cgroup_fd, const int *instances, size_t count,
                struct error *error) {
  if (order->kind == TARGET_SYSTEM)
    return 0;
  int result = 0;
  for (size_t i = 0; result == 0 && i < count; i++)
    result = tracefs_write(instances[i], order->inherit ? "1" : "0", "options/event-fork");
  for (int round = 0; result == 0 && round < LISTING_ROUNDS; round++) {
    AUTO_BUFFER struct buffer fresh = {0};
    list_new_threads(order, cgroup_fd, &fresh);
    const char *tids = buffer_text(&fresh);
    if (fresh.failed)
      result = -ENOMEM;
    if (!fresh.size)
      break;
    for (size_t i = 0; result == 0 && i < count; i++)
      result = tracefs_write(instances[i], tids, "set_event_pid");
  }
  if (result < 0)
    return ERROR(error, result, "cannot limit tracing to the target: %s", strerror(-result));
  // With no pid in its filter, an instance would record the whole machine.
  if (!known_tids.count)
    return ERROR(
        error, -ESRCH, "%s",
        order->kind == TARGET_CGROUP
            ? "the cgroup has no threads; tracing follows those that are in it at the start"
            : "the target exited before tracing began");
  return 0;
}

void scope_name_threads(const struct trace_order *order) {
  if (order->kind == TARGET_SYSTEM && tracefs_shares_our_pids())
    helper_name_all_threads();
  TABLE_FOR_EACH (entry, &known_tids)
    helper_name_thread((uint32_t)entry->key);
}
