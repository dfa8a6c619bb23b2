#include "process/thread_list.h"

#include "base/text.h"
#include "process/line_reader.h"
#include <dirent.h>
#include <fcntl.h>

// Limit: levels below a target cgroup. Past it: deeper threads are not listed.
#define LIMIT_CGROUP_DEPTH 32U

struct thread_list {
  const struct target *target;
  bool has_begun;
  struct process_tree *tree;
  struct proc_ids processes, threads;
  uint32_t pid; // whose threads are being listed
  size_t tid_index;

  DIR *folders[LIMIT_CGROUP_DEPTH];
  size_t depth;
  struct line_reader lines;
};

struct thread_list *thread_list_new(const struct target *target) {
  struct thread_list *list = calloc(1, sizeof *list);
  if (!list || !(list->tree = process_tree_of(target))) {
    free(list);
    return NULL;
  }
  list->target = target;
  list->processes.fd = list->threads.fd = list->lines.fd = -1;
  return list;
}

void thread_list_free(struct thread_list *list) {
  if (!list)
    return;
  proc_ids_close(&list->processes);
  proc_ids_close(&list->threads);
  line_reader_close(&list->lines);
  while (list->depth)
    closedir(list->folders[--list->depth]);
  process_tree_free(list->tree);
  free(list);
}

static void cgroup_enter(struct thread_list *list, int parent_fd, const char *name) {
  if (list->depth == LIMIT_CGROUP_DEPTH)
    return;
  int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR *folder = fd < 0 ? NULL : fdopendir(fd);
  if (!folder) {
    fd_close(&fd);
    return;
  }
  list->folders[list->depth++] = folder;
  if (line_reader_open(&list->lines, "/proc/self/fd/%d/cgroup.threads", fd) < 0)
    line_reader_open(&list->lines, "/proc/self/fd/%d/tasks", fd);
}

static enum listing_step next_in_cgroup(struct thread_list *list, uint32_t *tid) {
  if (!list->depth)
    return LISTING_END;
  char *line;
  if (list->lines.fd >= 0 && line_reader_next(&list->lines, &line) > 0) {
    uint64_t id = 0;
    text_to_u64(line, INT32_MAX, &id);
    *tid = (uint32_t)id;
    return id ? LISTING_FOUND : LISTING_WORKING;
  }
  line_reader_close(&list->lines);
  DIR *folder = list->folders[list->depth - 1];
  const struct dirent *entry = readdir(folder);
  if (!entry)
    closedir(list->folders[--list->depth]);
  else if (entry->d_type == DT_DIR && strcmp(entry->d_name, ".") != 0 &&
           strcmp(entry->d_name, "..") != 0)
    cgroup_enter(list, dirfd(folder), entry->d_name);
  return LISTING_WORKING;
}

static enum listing_step next_process(struct thread_list *list) {
  if (list->target->kind != TARGET_SYSTEM)
    return process_tree_next(list->tree, &list->pid);
  if ((list->pid = proc_ids_next(&list->processes)))
    return LISTING_FOUND;
  proc_ids_close(&list->processes);
  return LISTING_END;
}

static enum listing_step next_in_processes(struct thread_list *list, uint32_t *pid, uint32_t *tid) {
  if (list->threads.fd >= 0 && (*tid = proc_ids_next(&list->threads))) {
    *pid = list->pid;
    return LISTING_FOUND;
  }
  proc_ids_close(&list->threads);
  enum listing_step step = next_process(list);
  if (step == LISTING_FOUND)
    proc_ids_open(&list->threads, list->pid);
  return step == LISTING_END ? LISTING_END : LISTING_WORKING;
}

static enum listing_step next_named_thread(struct thread_list *list, uint32_t *tid) {
  if (list->tid_index == list->target->tid_count)
    return LISTING_END;
  *tid = list->target->tids[list->tid_index++];
  return *tid ? LISTING_FOUND : LISTING_WORKING;
}

static void begin_listing(struct thread_list *list) {
  list->tid_index = 0;
  if (list->target->kind == TARGET_CGROUP)
    cgroup_enter(list, list->target->cgroup_fd, ".");
  else if (list->target->kind == TARGET_SYSTEM)
    proc_ids_open(&list->processes, 0);
}

enum listing_step thread_list_next(struct thread_list *list, uint32_t *pid, uint32_t *tid) {
  const struct target *target = list->target;
  *pid = *tid = 0;
  if (!list->has_begun)
    begin_listing(list);
  enum listing_step step = target->kind == TARGET_CGROUP ? next_in_cgroup(list, tid)
                           : target->tid_count           ? next_named_thread(list, tid)
                                                         : next_in_processes(list, pid, tid);
  list->has_begun = step != LISTING_END;
  return step;
}
