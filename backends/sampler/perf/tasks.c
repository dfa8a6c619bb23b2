#include "backends/sampler/perf/tasks.h"

#include "base/clock.h"
#include "profile/tracker.h"

void tasks_init(struct perf_tasks *tasks, size_t cpu_count) {
  *tasks = (struct perf_tasks){.cpu_count = cpu_count};
  list_init(&tasks->pending);
  list_init(&tasks->postponed);
  list_init(&tasks->groups);
  list_init(&tasks->unused);
  list_init(&tasks->touched);
}

void tasks_free(struct perf_tasks *tasks) {
  TABLE_FOR_EACH (entry, &tasks->by_tid)
    free(entry->value);
  table_free(&tasks->by_tid);
}

struct perf_task *tasks_add(struct perf_tasks *tasks, uint32_t pid, uint32_t tid) {
  struct perf_task *task = tasks->by_tid.count < LIMIT_CAPTURE_THREADS
                               ? calloc(1, sizeof *task + tasks->cpu_count)
                               : NULL;
  if (!task || table_put(&tasks->by_tid, tid, task) < 0) {
    free(task);
    tasks->is_incomplete = true;
    return NULL;
  }
  task->pid = pid;
  task->tid = tid;
  return task;
}

void tasks_set_group(struct perf_tasks *tasks, struct perf_task *task, struct event_group *group) {
  struct event_group *old = task->group;
  task->group = group;
  task->is_own = false;
  memset(task->timings, 0, tasks->cpu_count);
  if (group) {
    group->members++;
    task->period_ns = group->period_ns;
  }
  if (old && --old->members == 0) {
    old->unused_ns = clock_now_ns();
    list_remove(&old->touched);
    list_remove(&old->link);
    list_append(&tasks->unused, &old->link);
  }
}

void tasks_remove(struct perf_tasks *tasks, struct perf_task *task) {
  tasks_set_group(tasks, task, NULL);
  table_remove(&tasks->by_tid, task->tid);
  list_remove(&task->link);
  free(task);
}

void tasks_ask_for_group(struct perf_tasks *tasks, struct perf_task *task) {
  if (!list_is_linked(&task->link))
    list_append(&tasks->pending, &task->link);
}

void tasks_touch(struct perf_tasks *tasks, struct event_group *group) {
  if (!list_is_linked(&group->touched))
    list_append(&tasks->touched, &group->touched);
}

void tasks_fork(struct perf_tasks *tasks, uint32_t parent_tid, uint32_t pid, uint32_t tid,
                uint64_t time_ns) {
  struct perf_task *task = tasks_find(tasks, tid);
  if (task && task->pid != pid) {
    tasks_remove(tasks, task);
    task = NULL;
  }
  struct perf_task *parent = tasks_find(tasks, parent_tid);
  // A thread with two groups is reported twice, and a listing may have come first.
  if (!parent || (task && task->group) || (!task && !(task = tasks_add(tasks, pid, tid))))
    return;
  struct event_group *group = parent->group;
  task->is_sampled = parent->is_sampled;
  task->born_ns = time_ns;
  task->is_new = !group || time_ns < group->inheritable_ns || parent->is_new;
  if (task->is_new) {
    tasks_ask_for_group(tasks, task);
    return;
  }
  list_remove(&task->link);
  tasks_set_group(tasks, task, group);
  if (group->is_outdated)
    tasks_ask_for_group(tasks, parent);
  // Its parent's group is about to be given up.
  if (list_is_linked(&parent->link))
    tasks_ask_for_group(tasks, task);
  group->has_children = true;
  tasks_touch(tasks, group);
}

// Another thread that execs takes over the id of the main thread, which exits like all the others.
static struct perf_task *take_over_main_thread(struct perf_tasks *tasks, uint32_t pid) {
  TABLE_FOR_EACH (entry, &tasks->by_tid) {
    struct perf_task *task = entry->value;
    if (task->pid != pid)
      continue;
    if (table_put(&tasks->by_tid, pid, task) < 0)
      return NULL;
    table_remove(&tasks->by_tid, task->tid);
    task->tid = pid;
    return task;
  }
  return NULL;
}

void tasks_exec(struct perf_tasks *tasks, uint32_t pid) {
  struct perf_task *task = tasks_find(tasks, pid);
  if (task || (task = take_over_main_thread(tasks, pid)))
    task->is_in_exec = true;
}
