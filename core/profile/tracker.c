#include "profile/tracker.h"

#include "base/clock.h"
#include "base/table.h"
#include "base/text.h"
#include "loop/loop.h"
#include "process/line_reader.h"
#include <errno.h>
#include <signal.h>

enum {
  // A thread can still be sampled in the kernel after its exit record.
  EXITED_THREADS_KEPT = 64,
  LOAD_ATTEMPTS = 16,
};

// The reading of one process's /proc/PID/maps.
struct loader {
  struct process *process;
  struct viewpoint viewpoint;
  struct address_space *space;
  struct proc_ids threads;
  unsigned attempts;
  bool saw_line;
  uint64_t fingerprint;
  struct line_reader lines;
};

struct tracker {
  struct table processes, threads;
  struct list live_threads, exited_threads; // oldest first
  size_t exited_count, unswept_count;
  uint32_t generation;
  uint64_t dropped_mappings;
  struct loader loader;
};

struct tracker *tracker_new(void) {
  struct tracker *tracker = calloc(1, sizeof *tracker);
  if (!tracker)
    return NULL;
  list_init(&tracker->live_threads);
  list_init(&tracker->exited_threads);
  tracker->generation = 1;
  return tracker;
}

static void loader_stop(struct loader *loader) {
  line_reader_close(&loader->lines);
  proc_ids_close(&loader->threads);
  address_space_unref(loader->space);
  loader->process = NULL;
}

static void process_free(struct tracker *tracker, struct process *process) {
  if (tracker->loader.process == process)
    loader_stop(&tracker->loader);
  if (table_get(&tracker->processes, process->pid) == process)
    table_remove(&tracker->processes, process->pid);
  address_space_unref(process->space);
  module_finish_jit(process->jit);
  module_unref(process->jit);
  cgroup_name_unref(process->cgroup);
  free(process);
}

static void thread_free(struct tracker *tracker, struct thread *thread) {
  table_remove(&tracker->threads, thread->tid);
  list_remove(&thread->link);
  tracker->exited_count -= thread->has_exited;
  if (--thread->process->thread_count == 0)
    process_free(tracker, thread->process);
  free(thread->backend_data);
  free(thread);
}

static void threads_free_oldest(struct tracker *tracker, struct list *threads) {
  thread_free(tracker, CONTAINER_OF(threads->next, struct thread, link));
}

void tracker_free(struct tracker *tracker) {
  if (!tracker)
    return;
  while (!list_is_empty(&tracker->live_threads))
    threads_free_oldest(tracker, &tracker->live_threads);
  while (!list_is_empty(&tracker->exited_threads))
    threads_free_oldest(tracker, &tracker->exited_threads);
  table_free(&tracker->processes);
  table_free(&tracker->threads);
  free(tracker);
}

// Replaces whatever had these ids before: the thread always, and the process if asked.
static struct thread *thread_add(struct tracker *tracker, uint32_t pid, uint32_t tid,
                                 bool is_new_process) {
  struct thread *old = table_get(&tracker->threads, tid);
  if (old)
    thread_free(tracker, old);
  if (tracker->threads.count - tracker->exited_count >= LIMIT_CAPTURE_THREADS)
    threads_free_oldest(tracker, &tracker->live_threads);

  struct process *process = is_new_process ? NULL : table_get(&tracker->processes, pid);
  if (!process) {
    process = calloc(1, sizeof *process);
    if (!process)
      return NULL;
    process->pid = pid;
  }
  struct thread *thread = calloc(1, sizeof *thread);
  if (!thread || table_put(&tracker->processes, pid, process) < 0 ||
      table_put(&tracker->threads, tid, thread) < 0) {
    free(thread);
    if (!process->thread_count)
      process_free(tracker, process);
    return NULL;
  }
  thread->process = process;
  thread->tid = tid;
  process->thread_count++;
  list_append(&tracker->live_threads, &thread->link);
  return thread;
}

struct thread *tracker_find_thread(const struct tracker *tracker, uint32_t tid) {
  return table_get(&tracker->threads, tid);
}

struct thread *tracker_thread(struct tracker *tracker, uint32_t pid, uint32_t tid) {
  struct thread *thread = table_get(&tracker->threads, tid);
  if (LIKELY(thread && thread->process->pid == pid))
    return thread;
  thread = thread_add(tracker, pid, tid, false);
  // The kernel gives id 0 to its idle threads, and to all those outside our pid namespace.
  if (thread && proc_comm_read(tid, thread->comm, sizeof thread->comm) < 0)
    TEXT_COPY(thread->comm, tid ? "[exited]" : "swapper");
  return thread;
}

struct viewpoint thread_viewpoint(const struct thread *thread) {
  const struct process *process = thread->process;
  return (struct viewpoint){{thread->tid, process->pid == thread->tid ? 0 : process->pid,
                             process->ancestors[0], process->ancestors[1]}};
}

struct cgroup_name *process_cgroup(struct process *process) {
  uint64_t now_ns = clock_now_ns();
  if (process->pid && (!process->cgroup_read_ns || now_ns - process->cgroup_read_ns > NS_PER_S)) {
    cgroup_name_read(process->pid, &process->cgroup);
    process->cgroup_read_ns = now_ns;
  }
  return process->cgroup;
}

static void loader_open(struct loader *loader, uint32_t tid) {
  address_space_unref(loader->space);
  loader->space = NULL;
  loader->saw_line = false;
  loader->fingerprint = 0;
  loader->viewpoint.ids[0] = tid;
  line_reader_open(&loader->lines, "/proc/%u/task/%u/maps", loader->process->pid, tid);
}

// A thread that has exited shows no mappings, even while the rest of its process runs on.
static bool loader_try_another_thread(struct loader *loader) {
  line_reader_close(&loader->lines);
  uint32_t pid = loader->process->pid;
  if (!pid || ++loader->attempts > LOAD_ATTEMPTS ||
      (loader->threads.fd < 0 && proc_ids_open(&loader->threads, pid) < 0))
    return false;
  uint32_t tid = proc_ids_next(&loader->threads);
  if (tid)
    loader_open(loader, tid);
  return tid != 0;
}

static int loader_run(struct tracker *tracker) {
  struct loader *loader = &tracker->loader;
  for (;;) {
    char *line;
    struct proc_mapping mapping;
    int result = line_reader_next(&loader->lines, &line);
    if (result > 0) {
      loader->saw_line = true;
      if (proc_mapping_parse(line, &mapping) && mapping.executable) {
        loader->fingerprint += proc_mapping_fingerprint(&mapping);
        if (address_space_map(&loader->space, &loader->viewpoint, &mapping) < 0)
          tracker->dropped_mappings++;
      }
      if (loop_should_yield())
        return -EAGAIN;
    } else if ((result == 0 && loader->saw_line) || !loader_try_another_thread(loader)) {
      break;
    }
  }
  // For a process that is gone, what was known of it is still the best there is.
  if (loader->space) {
    address_space_unref(loader->process->space);
    loader->process->space = address_space_ref(loader->space);
    loader->process->fingerprint = loader->fingerprint;
  }
  loader->process->generation = tracker->generation;
  loader_stop(loader);
  return 0;
}

int tracker_load(struct tracker *tracker, struct thread *thread) {
  struct loader *loader = &tracker->loader;
  if (LIKELY(thread->process->generation == tracker->generation))
    return 0;
  if (loader->process && loader->process != thread->process && loader_run(tracker) < 0)
    return -EAGAIN;
  if (!loader->process) {
    loader->process = thread->process;
    loader->viewpoint = thread_viewpoint(thread);
    loader->space = NULL;
    loader->threads.fd = -1;
    loader->attempts = 0;
    loader_open(loader, thread->tid);
  }
  return loader_run(tracker);
}

void tracker_forget_mappings(struct tracker *tracker) {
  if (tracker->loader.process)
    loader_stop(&tracker->loader);
  tracker->generation++;
  tracker_begin_sweep(tracker);
}

void tracker_begin_sweep(struct tracker *tracker) {
  tracker->unswept_count = tracker->threads.count - tracker->exited_count;
}

bool tracker_sweep_next(struct tracker *tracker) {
  if (!tracker->unswept_count || list_is_empty(&tracker->live_threads))
    return false;
  tracker->unswept_count--;
  struct thread *thread = CONTAINER_OF(tracker->live_threads.next, struct thread, link);
  list_remove(&thread->link);
  list_append(&tracker->live_threads, &thread->link);
  if (thread->tid && tgkill((pid_t)thread->process->pid, (pid_t)thread->tid, 0) < 0 &&
      errno == ESRCH)
    tracker_exit(tracker, thread->tid);
  return true;
}

void tracker_forget_process_mappings(struct tracker *tracker, struct process *process) {
  if (tracker->loader.process == process)
    loader_stop(&tracker->loader);
  process->generation = 0;
}

int tracker_fork(struct tracker *tracker, uint32_t parent_pid, uint32_t parent_tid, uint32_t pid,
                 uint32_t tid) {
  bool is_new_process = pid != parent_pid;
  struct thread *parent = tracker_thread(tracker, parent_pid, parent_tid);
  if (!parent || tid == parent_tid)
    return 0;
  if (tracker_load(tracker, parent) < 0)
    return -EAGAIN;

  // Adding a thread can evict the parent.
  struct thread parent_thread = *parent;
  struct process parent_process = *parent->process;
  struct address_space *space = address_space_ref(parent_process.space);
  // Most processes are never sampled, so only the first of a family is read for its cgroup.
  struct cgroup_name *cgroup = cgroup_name_ref(
      parent_process.ancestors[0] ? parent_process.cgroup : process_cgroup(parent->process));
  struct thread *thread = thread_add(tracker, pid, tid, is_new_process);
  if (thread)
    TEXT_COPY(thread->comm, parent_thread.comm);
  if (thread && is_new_process) {
    thread->process->space = address_space_ref(space);
    thread->process->cgroup = cgroup_name_ref(cgroup);
    thread->process->generation = tracker->generation;
    thread->process->ancestors[0] = parent_tid;
    thread->process->ancestors[1] = parent_process.ancestors[0];
  }
  address_space_unref(space);
  cgroup_name_unref(cgroup);
  return 0;
}

int tracker_map(struct tracker *tracker, uint32_t pid, uint32_t tid,
                const struct proc_mapping *mapping) {
  struct thread *thread = tracker_thread(tracker, pid, tid);
  if (thread && tracker_load(tracker, thread) < 0)
    return -EAGAIN;
  struct viewpoint viewpoint = thread ? thread_viewpoint(thread) : (struct viewpoint){0};
  if (!thread || address_space_map(&thread->process->space, &viewpoint, mapping) < 0)
    tracker->dropped_mappings++;
  return 0;
}

static void process_exec(struct tracker *tracker, struct process *process) {
  if (tracker->loader.process == process)
    loader_stop(&tracker->loader);
  address_space_unref(process->space);
  module_finish_jit(process->jit);
  module_unref(process->jit);
  process->space = NULL;
  process->jit = NULL;
  process->generation = tracker->generation;
  process->is_in_exec = true;
}

void tracker_rename(struct tracker *tracker, uint32_t pid, uint32_t tid, const char *comm,
                    bool is_exec) {
  struct thread *thread = tracker_thread(tracker, pid, tid);
  if (!thread)
    return;
  TEXT_COPY(thread->comm, comm);
  thread->stream_epoch = 0;
  if (!is_exec)
    return;
  process_exec(tracker, thread->process);
  // Another thread that execs takes over the id of the main thread, which exits.
  if (thread->has_exited) {
    thread->has_exited = false;
    tracker->exited_count--;
    list_remove(&thread->link);
    list_append(&tracker->live_threads, &thread->link);
    free(thread->backend_data);
    thread->backend_data = NULL;
  }
}

void tracker_exit(struct tracker *tracker, uint32_t tid) {
  struct thread *thread = table_get(&tracker->threads, tid);
  if (!thread || thread->has_exited)
    return;
  thread->has_exited = true;
  list_remove(&thread->link);
  list_append(&tracker->exited_threads, &thread->link);
  if (++tracker->exited_count > EXITED_THREADS_KEPT)
    threads_free_oldest(tracker, &tracker->exited_threads);
}

uint64_t tracker_dropped_mappings(const struct tracker *tracker) {
  return tracker->dropped_mappings;
}
