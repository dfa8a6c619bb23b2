#include "profile/tracker.h"

#include "base/clock.h"
#include "base/table.h"
#include "base/text.h"
#include "profile/moved_code.h"
#include <errno.h>
#include <signal.h>

enum {
  // A thread can still be sampled in the kernel after its exit record.
  EXITED_THREADS_KEPT = 64,
};

// A process shares it with its snapshots, any of which may be the first to meet JIT code.
struct jit_slot {
  unsigned references;
  struct module *module;
};

struct snapshot {
  struct thread thread;
  struct process process;
};

struct tracker {
  struct table processes, threads;
  struct list live_threads, exited_threads; // oldest first
  size_t exited_count, unswept_count;
  uint32_t generation;
  uint64_t lost_until_ns, dropped_mappings;
  struct runtime_options runtime_options;
};

struct tracker *tracker_new(void) {
  struct tracker *tracker = calloc(1, sizeof *tracker);
  if (!tracker)
    return NULL;
  list_init(&tracker->live_threads);
  list_init(&tracker->exited_threads);
  tracker->generation = 1;
  helper_calls_expect(true);
  return tracker;
}

static void process_forget_program(struct process *process) {
  address_space_unref(process->space);
  process->space = NULL;
  process_runtime_unref(process->runtime);
  process->runtime = NULL;
  struct jit_slot *slot = process->jit;
  process->jit = NULL;
  if (!slot || --slot->references)
    return;
  module_finish_jit(slot->module);
  module_unref(slot->module);
  free(slot);
}

static void process_free(struct tracker *tracker, struct process *process) {
  if (table_get(&tracker->processes, process->pid) == process)
    table_remove(&tracker->processes, process->pid);
  process_forget_program(process);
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

struct runtime_options *tracker_runtime_options(struct tracker *tracker) {
  return &tracker->runtime_options;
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
  helper_calls_expect(false);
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
  thread->comm_generation = tracker->generation;
  process->thread_count++;
  list_append(&tracker->live_threads, &thread->link);
  return thread;
}

struct thread *tracker_find_thread(const struct tracker *tracker, uint32_t tid) {
  return table_get(&tracker->threads, tid);
}

// The records that were lost may have had an exec or a new name.
static void thread_reread_comm(const struct tracker *tracker, struct thread *thread) {
  char comm[sizeof thread->comm];
  thread->comm_generation = tracker->generation;
  if (proc_comm_read(thread->tid, comm, sizeof comm) < 0 || strcmp(comm, thread->comm) == 0)
    return;
  TEXT_COPY(thread->comm, comm);
  thread->stream_epoch = 0;
}

struct thread *tracker_thread(struct tracker *tracker, uint32_t pid, uint32_t tid) {
  struct thread *thread = table_get(&tracker->threads, tid);
  if (LIKELY(thread && thread->process->pid == pid)) {
    if (UNLIKELY(thread->comm_generation != tracker->generation))
      thread_reread_comm(tracker, thread);
    return thread;
  }
  thread = thread_add(tracker, pid, tid, false);
  // The kernel gives id 0 to its idle threads, and to all those outside our pid namespace.
  if (thread && proc_comm_read(tid, thread->comm, sizeof thread->comm) < 0)
    TEXT_COPY(thread->comm, tid ? "[exited]" : "swapper");
  return thread;
}

struct fs_view thread_fs_view(const struct thread *thread) {
  const struct process *process = thread->process;
  return (struct fs_view){{thread->tid, process->pid == thread->tid ? 0 : process->pid,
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

static struct jit_slot *process_jit_slot(struct process *process) {
  if (!process->jit && (process->jit = calloc(1, sizeof *process->jit)))
    process->jit->references = 1;
  return process->jit;
}

struct module *thread_jit_module(const struct thread *thread) {
  struct jit_slot *slot = process_jit_slot(thread->process);
  if (slot && !slot->module) {
    struct fs_view view = thread_fs_view(thread);
    slot->module = module_for_jit(&view, thread->process->pid);
  }
  return slot ? slot->module : NULL;
}

struct thread *thread_snapshot(const struct thread *thread) {
  struct snapshot *snapshot = process_jit_slot(thread->process) ? malloc(sizeof *snapshot) : NULL;
  if (!snapshot)
    return NULL;
  *snapshot = (struct snapshot){*thread, *thread->process};
  struct process *process = snapshot->thread.process = &snapshot->process;
  snapshot->thread.link = (struct list){0};
  snapshot->thread.backend_data = NULL;
  process->is_snapshot = true;
  process->jit->references++;
  process_runtime_ref(process->runtime);
  address_space_ref(process->space);
  cgroup_name_ref(process->cgroup);
  return &snapshot->thread;
}

void thread_snapshot_free(struct thread *thread) {
  if (!thread)
    return;
  process_forget_program(thread->process);
  cgroup_name_unref(thread->process->cgroup);
  free(CONTAINER_OF(thread, struct snapshot, thread));
}

void tracker_reload(struct tracker *tracker, const struct thread *thread, enum reload_trust trust) {
  struct fs_view view = thread_fs_view(thread);
  address_space_reload(&thread->process->space, &view, trust);
  process_runtime_search(&thread->process->runtime, &tracker->runtime_options, &view, NULL);
  thread->process->generation = tracker->generation;
}

// A snapshot is of its own moment, which a later loss of records does not change.
static void process_begin_load(struct tracker *tracker, const struct thread *thread) {
  const struct process *process = thread->process;
  if (UNLIKELY(process->generation != tracker->generation) &&
      (!process->is_snapshot || !process->generation))
    tracker_reload(tracker, thread, process->generation ? TRUST_UNCHANGED : TRUST_EVERYTHING);
}

void tracker_doubt(struct tracker *tracker, const struct thread *thread, uint32_t doubt) {
  struct process *process = thread->process;
  if (doubt == 1 || doubt == process->doubt || process->is_snapshot)
    return;
  process->doubt = doubt;
  if (process->generation)
    tracker_reload(tracker, thread, TRUST_UNCHANGED);
}

int tracker_watch_code(struct tracker *tracker, const struct thread *thread, uint64_t time_ns) {
  struct process *process = thread->process;
  if (!process->is_snapshot) {
    struct fs_view view = thread_fs_view(thread);
    process_begin_load(tracker, thread);
    moved_code_watch(&process->space, &view, time_ns);
  }
  return moved_code_is_being_sought(process->space) ? -EINPROGRESS : 0;
}

int tracker_load(struct tracker *tracker, struct thread *thread) {
  struct process *process = thread->process;
  process_begin_load(tracker, thread);
  int result = address_space_settle(process->space, &tracker->dropped_mappings);
  // It was forked from a process that has since got stuck, or ended.
  uint32_t unread_pid = address_space_unread_pid(process->space);
  if (UNLIKELY(unread_pid) && unread_pid != process->pid && (result == 0 || result == -ETIMEDOUT)) {
    tracker_reload(tracker, thread, TRUST_UNOPPOSED);
    result = address_space_settle(process->space, &tracker->dropped_mappings);
  }
  process->fingerprint = address_space_fingerprint(process->space);
  return result;
}

int tracker_find_runtime(struct tracker *tracker, const struct thread *thread,
                         struct runtime_plan *plan) {
  process_begin_load(tracker, thread);
  const struct process_runtime *runtime = thread->process->runtime;
  const struct runtime_plan *found = process_runtime_plan(runtime);
  *plan = found ? *found : (struct runtime_plan){0};
  return runtime && runtime->search ? -EINPROGRESS : 0;
}

void tracker_lose_records(struct tracker *tracker, uint64_t until_ns) {
  tracker->generation++;
  tracker->lost_until_ns = MAX(tracker->lost_until_ns, until_ns);
  tracker_begin_sweep(tracker);
}

bool tracker_lacks_records(const struct tracker *tracker, uint64_t time_ns) {
  return time_ns < tracker->lost_until_ns;
}

void tracker_distrust(struct tracker *tracker, uint32_t tid) {
  const struct thread *thread = table_get(&tracker->threads, tid);
  if (thread)
    thread->process->generation = tracker->generation - 1;
}

void tracker_begin_sweep(struct tracker *tracker) {
  tracker->unswept_count = tracker->threads.count - tracker->exited_count;
}

bool tracker_sweep_next(struct tracker *tracker, const struct thread **gone) {
  if (!tracker->unswept_count || list_is_empty(&tracker->live_threads))
    return false;
  tracker->unswept_count--;
  struct thread *thread = CONTAINER_OF(tracker->live_threads.next, struct thread, link);
  list_remove(&thread->link);
  list_append(&tracker->live_threads, &thread->link);
  bool is_gone = thread->tid && tgkill((pid_t)thread->process->pid, (pid_t)thread->tid, 0) < 0 &&
                 errno == ESRCH;
  *gone = is_gone ? thread : NULL;
  return true;
}

void tracker_forget_process_mappings(struct tracker *tracker UNUSED, struct process *process) {
  process->generation = 0;
}

int tracker_fork(struct tracker *tracker, uint32_t parent_pid, uint32_t parent_tid, uint32_t pid,
                 uint32_t tid) {
  bool is_new_process = pid != parent_pid;
  struct thread *parent = tracker_thread(tracker, parent_pid, parent_tid);
  if (!parent || tid == parent_tid)
    return 0;
  process_begin_load(tracker, parent);

  // Adding a thread can evict the parent.
  struct thread parent_thread = *parent;
  struct process parent_process = *parent->process;
  struct address_space *space = address_space_ref(parent_process.space);
  process_runtime_ref(parent_process.runtime);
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
    struct fs_view view = thread_fs_view(thread);
    thread->process->runtime = process_runtime_fork(parent_process.runtime, &view);
  }
  address_space_unref(space);
  cgroup_name_unref(cgroup);
  process_runtime_unref(parent_process.runtime);
  return 0;
}

int tracker_map(struct tracker *tracker, uint32_t pid, uint32_t tid,
                const struct proc_mapping *mapping) {
  struct thread *thread = tracker_thread(tracker, pid, tid);
  if (thread && (!thread->process->generation || !tracker_lacks_records(tracker, mapping->time_ns)))
    process_begin_load(tracker, thread);
  struct fs_view view = thread ? thread_fs_view(thread) : (struct fs_view){0};
  if (!thread || address_space_map(&thread->process->space, &view, mapping) < 0)
    tracker->dropped_mappings++;
  if (thread)
    process_runtime_search(&thread->process->runtime, &tracker->runtime_options, &view, mapping);
  return 0;
}

static void process_exec(struct tracker *tracker, struct process *process) {
  address_space_end_reload(process->space, process->pid);
  process_forget_program(process);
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
