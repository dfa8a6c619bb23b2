// The module of a process's JIT code, whose names are in /tmp/perf-PID.map.
#include "modules/internal.h"

#include "base/clock.h"
#include <fcntl.h>
#include <stdio.h>

// Limit: how often a perf map's size is read. Past it: a reused address keeps its old name that
// long.
#define LIMIT_PERF_MAP_LOOK_MS 50U
// Limit: the pause between searches for a perf map that is not there. Past it: it grows no further.
#define LIMIT_PERF_MAP_SEARCH_MS 10000U

static void perf_map_inspected(struct helper_call *call, int result, struct helper_data *answer) {
  struct module *module = CONTAINER_OF(call, struct module, call);
  const struct inspection *found = (const void *)answer->bytes.data;
  if (result == 0) {
    module->inquiry->request.since_unix_ns = found->process_start_unix_ns;
    if (module->folder_fd < 0)
      module->folder_fd = helper_fds_take(&answer->fds, found->has_file);
    if (found->has_file) {
      module_file_close(&module->file);
      module_file_adopt(&module->file, helper_fds_take(&answer->fds, 0), &found->file);
      module->file.is_growing = true;
    } else if (found->file.inode == module->file.identity.inode) {
      module->file.identity = found->file;
    }
  }
  if (module->is_refresh_due) {
    module_refresh_jit(module);
  } else if (module->has_finished) {
    helper_close(&module->folder_fd);
    inquiry_free(module->inquiry);
    module->inquiry = NULL;
  }
}

void module_refresh_jit(struct module *module) {
  struct inquiry *inquiry = module->inquiry;
  if (module->kind != sonde_ModuleKind_MODULE_JIT || !inquiry)
    return;
  // The helper may have looked already.
  module->is_refresh_due = helper_call_is_pending(&module->call);
  if (module->is_refresh_due)
    return;
  inquiry->request.known = module->file.identity;
  struct helper_request request = {
      inspect_perf_map, &inquiry->request, inquiry->size,
      helper_key(HELPER_KEY_VIEW, fs_view_pid(&inquiry->request.view))};
  int folder_fd = module->folder_fd < 0 ? -1 : fcntl(module->folder_fd, F_DUPFD_CLOEXEC, 0);
  if (folder_fd >= 0)
    helper_fds_add(&request.fds, folder_fd);
  if (folder_fd >= 0 || module->folder_fd < 0)
    helper_call_start(&module->call, &request, perf_map_inspected);
}

bool module_is_refreshing(const struct module *module) {
  return module->kind == sonde_ModuleKind_MODULE_JIT && helper_call_is_pending(&module->call);
}

static void look_at_size(struct module *module) {
  uint64_t now_ns = clock_now_ns();
  struct perf_map_size *latest = module->sizes;
  struct file_identity file;
  module->first_look_ns = module->first_look_ns ?: now_ns;
  module->next_look_ns = now_ns + LIMIT_PERF_MAP_LOOK_MS * NS_PER_MS;
  if (module->file.fd < 0 && !module_is_refreshing(module)) {
    module->next_look_ns +=
        MIN(now_ns - module->first_look_ns, LIMIT_PERF_MAP_SEARCH_MS * NS_PER_MS);
    module_refresh_jit(module);
  }
  if (module->file.fd < 0 || identity_read_cached(module->file.fd, &file) < 0)
    return;
  if (file.size != latest->bytes) {
    uint64_t now_unix_ns = clock_read_ns(CLOCK_REALTIME);
    uint64_t age_ns =
        MIN(now_unix_ns - MIN(file.modified_ns, now_unix_ns), now_ns - latest->seen_ns);
    memmove(latest + 1, latest, sizeof module->sizes - sizeof *latest);
    *latest = (struct perf_map_size){file.size, now_ns - age_ns};
  }
  latest->seen_ns = now_ns;
}

// Samples are read late, so the file may have grown since. Its time tells only of the last write:
// an older size is used for a sample before that, unless it was last seen long before the sample.
uint64_t module_perf_map_size(struct module *module, uint64_t time_ns) {
  if (time_ns >= module->next_look_ns)
    look_at_size(module);
  const struct perf_map_size *size = module->sizes;
  while (size + 1 < module->sizes + ARRAY_SIZE(module->sizes) && time_ns < size->since_ns &&
         size[1].seen_ns && size[1].seen_ns + NS_PER_S > time_ns)
    size++;
  return size->bytes;
}

void module_finish_jit(struct module *module) {
  if (!module)
    return;
  module->has_finished = true;
  if (module->references > 1)
    module_refresh_jit(module);
}

struct module *module_for_jit(const struct fs_view *view, uint32_t pid) {
  uint64_t own_pid = pid, uid = geteuid();
  proc_status_number(pid, "NStgid", true, &own_pid);
  for (size_t i = 0; i < ARRAY_SIZE(view->ids); i++)
    if (proc_status_number(view->ids[i], "Uid", true, &uid) == 0)
      break;
  char path[48];
  snprintf(path, sizeof path, "/tmp/perf-%u.map", (unsigned)own_pid);
  struct module *module = module_new(sonde_ModuleKind_MODULE_JIT, path);
  if (!module || !(module->inquiry = inquiry_new(view, &(struct proc_mapping){.path = path}))) {
    module_unref(module);
    return NULL;
  }
  module->inquiry->request.owner_uid = (uint32_t)uid;
  module->inquiry->request.since_unix_ns = module->created_unix_ns;
  module->is_prepared = true;
  module_refresh_jit(module);
  return module;
}
