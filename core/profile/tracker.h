// The processes and threads of one capture, as they were at the moment of the record being read.
// The backend reports forks, execs, mappings and exits in time order; a process that was there
// before is read from /proc when first needed.
//
// A helper does that reading, and later changes are kept until its answer comes. So no record has
// to wait, and only a sample does.
#pragma once

#include "base/list.h"
#include "process/cgroup.h"
#include "profile/address_space.h"
#include "profile/process_runtime.h"

// Limit: threads followed. Past it: the oldest is forgotten, and read again if sampled; the other
// modes count what they drop.
#define LIMIT_CAPTURE_THREADS (128 * KIB)

struct process {
  uint32_t pid, ancestors[2];
  uint32_t thread_count;
  uint32_t generation; // differs from the tracker's if the mappings have yet to be read
  uint32_t doubt;      // of the latest sample that had them read again
  bool is_in_exec;     // nothing of the new program has run yet
  bool is_snapshot;
  struct address_space *space;
  struct jit_slot *jit;
  struct process_runtime *runtime; // NULL if it has none
  uint64_t reloaded_ns;            // when code in no known mapping last made it be read again
  uint64_t fingerprint; // the sum of proc_mapping_fingerprint, when it was last read from /proc
  struct cgroup_name *cgroup;
  uint64_t cgroup_read_ns;
};

struct thread {
  struct list link;
  struct process *process;
  uint32_t tid;
  bool has_exited;
  char comm[16];
  uint32_t comm_generation;             // the tracker's, when that was last known to be right
  uint32_t stream_number, stream_epoch; // for the profile stream; epoch 0 is never current
  uint64_t touched_ns, touch_pause_ns;  // for stack_touch
  void *backend_data;                   // given to free() with the thread
};

struct tracker;

struct tracker *tracker_new(void);
void tracker_free(struct tracker *tracker);
// To be set before the first thread is added. No runtime is looked for unless they ask for it.
struct runtime_options *tracker_runtime_options(struct tracker *tracker);

// Finds or adds a thread, which stays valid until the next call that takes a thread id.
// NULL when out of memory.
struct thread *tracker_thread(struct tracker *tracker, uint32_t pid, uint32_t tid);
struct thread *tracker_find_thread(const struct tracker *tracker, uint32_t tid);

// Makes sure that the mappings of the thread's process are known. Returns 0, -EAGAIN to be
// repeated in a later turn, -EINPROGRESS, or -ETIMEDOUT while the process is stuck.
int tracker_load(struct tracker *tracker, struct thread *thread);
// Sets what must be read of a thread that holds still, which may be nothing. Returns 0, or
// -EINPROGRESS while its process is being searched for a runtime.
int tracker_find_runtime(struct tracker *tracker, const struct thread *thread,
                         struct runtime_plan *plan);
// Changes may go unreported from here until `until_ns`, which has passed on the clock: every
// process is read again when next needed.
void tracker_lose_records(struct tracker *tracker, uint64_t until_ns);
bool tracker_lacks_records(const struct tracker *tracker, uint64_t time_ns);
// Reads one process again, and takes what it finds for the truth.
void tracker_forget_process_mappings(struct tracker *tracker, struct process *process);
void tracker_reload(struct tracker *tracker, const struct thread *thread, enum reload_trust trust);
// For a sample with a raw_sample.mapping_doubt.
void tracker_doubt(struct tracker *tracker, const struct thread *thread, uint32_t doubt);
// As moved_code_watch, for a snapshot too. Returns 0 or -EINPROGRESS.
int tracker_watch_code(struct tracker *tracker, const struct thread *thread, uint64_t time_ns);

// These return 0.
int tracker_fork(struct tracker *tracker, uint32_t parent_pid, uint32_t parent_tid, uint32_t pid,
                 uint32_t tid);
int tracker_map(struct tracker *tracker, uint32_t pid, uint32_t tid,
                const struct proc_mapping *mapping);

void tracker_rename(struct tracker *tracker, uint32_t pid, uint32_t tid, const char *comm,
                    bool is_exec);
void tracker_exit(struct tracker *tracker, uint32_t tid);
// Follows a record from a time that lacks others, which may have undone it.
void tracker_distrust(struct tracker *tracker, uint32_t tid);

// An exit goes unreported if its record is lost, or if the thread had left the target's cgroup.
// A sweep looks at one thread for each call, and ends by returning false. It sets `*gone` to the
// thread if that no longer exists, and otherwise to NULL.
void tracker_begin_sweep(struct tracker *tracker);
bool tracker_sweep_next(struct tracker *tracker, const struct thread **gone);

// Mappings that could not be kept, for want of memory or past a limit.
uint64_t tracker_dropped_mappings(const struct tracker *tracker);

// A copy of the thread and its process as they are now, for a sample that has to wait. It can stand
// for the thread anywhere, and outlasts its exec and exit. NULL when out of memory.
struct thread *thread_snapshot(const struct thread *thread);
// Accepts NULL.
void thread_snapshot_free(struct thread *thread);

struct fs_view thread_fs_view(const struct thread *thread);
// That of the process's generated code; the reference stays the process's. May be NULL.
struct module *thread_jit_module(const struct thread *thread);
// As of the last second. A process that is gone has the one that it was born into.
struct cgroup_name *process_cgroup(struct process *process);
