// Which events sample which thread. The agent opens a group of events on a thread, and the threads
// and processes that it starts inherit copies of them. A cgroup or the machine has one group.
#pragma once

#include "base/list.h"
#include "base/table.h"

struct group_event {
  int fd;
  uint32_t cpu_index;
  bool takes_samples, times_target;
};

struct event_group {
  struct list link;    // in `groups`, or in `unused` once no task has it
  struct list touched; // in `touched`, if its period may be due for a change
  uint32_t members;    // tasks
  uint32_t first_tid;  // of the task that it was opened on
  bool has_children;
  // Its events may end with a child, so it takes no new period. Once it needs one it is outdated,
  // and a member that forks leaves it.
  bool is_swappable, is_outdated;
  uint64_t first_id;            // no event of an earlier group has so high an id
  uint64_t opened_ns;           // when the first of its events was
  uint64_t inheritable_ns;      // a thread that starts after this has copies of them all
  uint64_t unused_ns;           // when its last member left
  uint64_t sampled_ns, ramp_ns; // of all its members; see period.h
  // A new period reaches the agent's events, and later copies of them.
  uint64_t level_ns, period_ns, earlier_period_ns, retimed_ns;
  uint8_t timing; // differs after each new period, and is never 0
  size_t event_count;
  struct group_event events[];
};

struct perf_task {
  struct list link; // in `pending` or `postponed`, if it is to get a group of its own
  struct event_group *group;
  uint32_t pid, tid;
  bool is_sampled;  // and not only followed for its process's mappings
  bool is_own;      // its group was opened on it
  bool is_new;      // the engine may have missed some of its sideband
  bool is_in_exec;  // nothing has been mapped since
  bool is_detached; // the kernel has taken its events away, or it has had to run without
  uint64_t born_ns; // 0 if that was not seen
  uint64_t sampled_ns, period_ns;
  uint8_t timings[]; // for each CPU, the group's at its last sample there
};

struct perf_tasks {
  struct table by_tid;
  struct list pending, postponed, groups, unused, touched;
  size_t cpu_count;
  bool is_incomplete; // a group may have members that are not known
};

void tasks_init(struct perf_tasks *tasks, size_t cpu_count);
// The groups must have been closed.
void tasks_free(struct perf_tasks *tasks);

static inline struct perf_task *tasks_find(const struct perf_tasks *tasks, uint32_t tid) {
  return table_get(&tasks->by_tid, tid);
}

// NULL past the limit or when out of memory.
struct perf_task *tasks_add(struct perf_tasks *tasks, uint32_t pid, uint32_t tid);
void tasks_remove(struct perf_tasks *tasks, struct perf_task *task);
// `group` may be NULL.
void tasks_set_group(struct perf_tasks *tasks, struct perf_task *task, struct event_group *group);
void tasks_ask_for_group(struct perf_tasks *tasks, struct perf_task *task);
void tasks_touch(struct perf_tasks *tasks, struct event_group *group);

void tasks_fork(struct perf_tasks *tasks, uint32_t parent_tid, uint32_t pid, uint32_t tid,
                uint64_t time_ns);
void tasks_exec(struct perf_tasks *tasks, uint32_t pid);
