#include "backends/sampler/perf/attach.h"

#include "backends/sampler/perf_system.h"
#include "base/clock.h"
#include "loop/loop.h"
#include "profile/pipeline.h"
#include <stdio.h>
#include <sys/resource.h>

enum {
  // A thread that starts during a listing inherits events only if its creator already had them,
  // so the threads are listed again until no new one turns up.
  LISTING_ROUNDS = 4,
  // A fork copies its events this long before it is reported, at most as a rule.
  FORK_MS = 5,
  MOST_EVENTS_ON_A_CPU = 3,
  CPU_CHECK_MS = 200,
};

// What reading an event gives, after its value.
enum {
  COUNT_RUNNING_NS = 1,
  COUNT_LOST,
  COUNT_WORDS,
};

int attachment_init(struct attachment *attachment, struct sample_source *source,
                    const struct event *event, const struct rings *rings) {
  const struct target *target = source->target;
  *attachment = (struct attachment){source, event, rings, .threads.fd = -1};
  tasks_init(&attachment->tasks, rings_cpu_count(&target->usable_cpus));
  period_init(&attachment->policy, source, &attachment->tasks);
  // Sideband is inherited even where samples are not.
  attachment->tasks.is_incomplete = !target->inherit;
  if (target->kind != TARGET_TASKS)
    return 0;
  attachment->rounds_left = target->at_exec ? 1 : LISTING_ROUNDS;
  attachment->is_listing = true;
  return (attachment->tree = process_tree_of(target)) ? 0 : -ENOMEM;
}

static void list_thread(struct attachment *attachment, uint32_t tid) {
  struct perf_tasks *tasks = &attachment->tasks;
  if (tasks_find(tasks, tid))
    return;
  struct perf_task *task = tasks_add(tasks, attachment->listed_pid, tid);
  if (!task) {
    source_warn(attachment->source, "threads_dropped", 1);
    return;
  }
  task->is_new = true;
  task->is_sampled = attachment->is_running || target_has_thread(attachment->source->target, tid);
  tasks_ask_for_group(tasks, task);
  attachment->found_in_round = true;
}

bool attachment_list_next(struct attachment *attachment) {
  if (!attachment->is_listing)
    return false;
  uint32_t tid = attachment->threads.fd >= 0 ? proc_ids_next(&attachment->threads) : 0;
  if (tid) {
    list_thread(attachment, tid);
    return true;
  }
  proc_ids_close(&attachment->threads);
  enum listing_step step = process_tree_next(attachment->tree, &attachment->listed_pid);
  if (step == LISTING_FOUND)
    proc_ids_open(&attachment->threads, attachment->listed_pid);
  if (step == LISTING_END) {
    attachment->rounds_left = attachment->found_in_round ? attachment->rounds_left - 1 : 0;
    attachment->is_listing = attachment->found_in_round = false;
  }
  return attachment->is_listing;
}

bool attachment_can_afford_sideband(const struct attachment *attachment) {
  const struct perf_tasks *tasks = &attachment->tasks;
  struct rlimit limit;
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         tasks->by_tid.count * (2 * tasks->cpu_count + 1) <= limit.rlim_cur / 2;
}

static bool is_held(const struct attachment *attachment) {
  return attachment->source->target->at_exec && !attachment->is_running;
}

static int open_event(struct attachment *attachment, struct perf_event_attr attributes, int pid,
                      const struct ring *ring) {
  struct event_group *group = attachment->opening;
  bool is_cgroup = attachment->source->target->kind == TARGET_CGROUP;
  attributes.disabled = attributes.enable_on_exec = is_held(attachment);
  AUTO_CLOSE int fd =
      perf_system_open(&attributes, pid, (int)ring->cpu, is_cgroup ? PERF_FLAG_PID_CGROUP : 0);
  int result = fd < 0 ? fd : perf_system_redirect(fd, ring->fd);
  if (result == 0 && !group->event_count)
    group->first_id = perf_system_id(fd);
  if (result == 0)
    group->events[group->event_count++] = (struct group_event){
        fd_take(&fd), (uint32_t)attachment->cpu_index, attributes.sample_stack_user != 0,
        attributes.sample_stack_user == attachment->event->attributes.sample_stack_user};
  return result;
}

// A thread that is not sampled, or that is on a CPU that is not, still changes the mappings.
static int open_on_cpu(struct attachment *attachment, int pid, bool is_sampled) {
  const struct rings *rings = attachment->rings;
  const struct ring *ring = &rings->all[attachment->cpu_index];
  const struct target *target = attachment->source->target;
  const struct event *event = attachment->event;
  struct perf_event_attr samples = event->attributes, sideband = event_dummy();
  sideband.inherit = target->kind == TARGET_TASKS;
  samples.inherit = sideband.inherit && target->inherit;
  if (event->description.weight_is_time)
    samples.sample_period = attachment->opening->period_ns;
  // If a child has copies of all of a thread's events, the kernel swaps the two sets at a switch,
  // which saves it stopping one timer and starting another. But the originals then end with the
  // child, and no longer take a new period. So a group that will need one gets an event that is not
  // copied. Where descriptors are short, the copies and their periods have to do.
  struct event_group *group = attachment->opening;
  if (samples.inherit && is_sampled && event->description.weight_is_time && !group->event_count &&
      rings_have_sideband(rings)) {
    group->is_swappable =
        !attachment->has_outdated_group && period_is_final(&attachment->policy, group);
    int result = group->is_swappable ? 0 : open_event(attachment, event_dummy(), pid, ring);
    if (result < 0)
      return result;
  }
  is_sampled = is_sampled && cpu_list_has(&target->cpus, ring->cpu);
  if (is_sampled && !rings_have_sideband(rings) && samples.inherit == sideband.inherit) {
    event_add_sideband(&samples);
    return open_event(attachment, samples, pid, ring);
  }
  event_add_sideband(&sideband);
  int result = open_event(attachment, sideband, pid,
                          rings_have_sideband(rings) ? ring + rings->cpu_count : ring);
  if (result < 0 || !is_sampled)
    return result;
  result = open_event(attachment, samples, pid, ring);
  if (result < 0 || !event->description.wall_clock || !event->description.kernel_frames)
    return result;
  struct perf_event_attr switches = event_for_switches(event);
  switches.inherit = samples.inherit;
  return open_event(attachment, switches, pid, ring);
}

static void close_last_event(struct attachment *attachment, struct event_group *group) {
  const struct group_event *event = &group->events[--group->event_count];
  uint64_t counts[COUNT_WORDS];
  if (perf_system_read(event->fd, counts, ARRAY_SIZE(counts)) == 0) {
    *(event->takes_samples ? &attachment->lost_samples : &attachment->lost_sideband) +=
        counts[COUNT_LOST];
    attachment->running_ns += event->times_target ? counts[COUNT_RUNNING_NS] : 0;
  }
  close(event->fd);
}

static bool close_next_of(struct attachment *attachment, struct list *groups) {
  if (list_is_empty(groups))
    return false;
  struct event_group *group = CONTAINER_OF(groups->next, struct event_group, link);
  if (group->event_count) {
    close_last_event(attachment, group);
    return true;
  }
  list_remove(&group->link);
  list_remove(&group->touched);
  free(group);
  return true;
}

// Opens a group on one more CPU, for a task or, without one, for all of the target. Returns 0 once
// it is whole, -EAGAIN, or a failure. It is then the last of the groups, or is gone.
static int open_group_next(struct attachment *attachment, struct perf_task *task) {
  const struct target *target = attachment->source->target;
  size_t cpu_count = attachment->rings->cpu_count;
  struct event_group *group = attachment->opening;
  if (!group) {
    group =
        calloc(1, sizeof *group + (MOST_EVENTS_ON_A_CPU * cpu_count + 1) * sizeof *group->events);
    if (!group)
      return -ENOMEM;
    list_append(&attachment->tasks.groups, &group->link);
    group->opened_ns = clock_now_ns();
    group->first_tid = task ? task->tid : 0;
    if (attachment->event->description.weight_is_time)
      period_choose_first(&attachment->policy, group, task);
    attachment->opening = group;
    attachment->cpu_index = 0;
  }
  int pid = task ? (int)task->tid : target->kind == TARGET_CGROUP ? target->cgroup_fd : -1;
  int result = open_on_cpu(attachment, pid, !task || task->is_sampled);
  if ((result == 0 || result == -ENODEV) && ++attachment->cpu_index < cpu_count)
    return -EAGAIN;
  attachment->opening = NULL;
  if (result == 0 || result == -ENODEV) {
    group->inheritable_ns = is_held(attachment) ? 0 : clock_now_ns() + FORK_MS * NS_PER_MS;
    return 0;
  }
  while (group->event_count)
    close_last_event(attachment, group);
  list_remove(&group->link);
  free(group);
  return result == -EAGAIN || result == -EINPROGRESS ? -EBUSY : result;
}

static struct event_group *newest_group(const struct attachment *attachment) {
  return CONTAINER_OF(attachment->tasks.groups.previous, struct event_group, link);
}

static int open_on_cpus(struct attachment *attachment, struct error *error) {
  bool is_cgroup = attachment->source->target->kind == TARGET_CGROUP;
  int result = attachment->cpu_group ? 0 : open_group_next(attachment, NULL);
  if (result == 0)
    attachment->cpu_group = newest_group(attachment);
  if (result == 0 || result == -EAGAIN)
    return result;
  if (result == -ENOENT && is_cgroup)
    return ERROR(
        error, result,
        "the cgroup is gone, or lacks the perf_event controller; if no controller has been "
        "enabled since boot, write +pids to /sys/fs/cgroup/cgroup.subtree_control");
  return event_explain(result, is_cgroup ? "a cgroup" : "the whole machine", false, error);
}

// False if the CPU is offline after all.
static bool open_on_late_cpu(struct attachment *attachment, size_t cpu_index) {
  const struct target *target = attachment->source->target;
  struct event_group *group = attachment->opening = attachment->cpu_group;
  size_t earlier_count = group->event_count;
  attachment->cpu_index = cpu_index;
  int result =
      open_on_cpu(attachment, target->kind == TARGET_CGROUP ? target->cgroup_fd : -1, true);
  attachment->opening = NULL;
  while (result < 0 && group->event_count > earlier_count)
    close_last_event(attachment, group);
  source_warn(attachment->source, "cpus_not_sampled", result < 0 && result != -ENODEV);
  // What it has run until now has left no records.
  if (result == 0)
    source_yield_sideband(attachment->source, &(struct sideband){SIDEBAND_MAPS_LOST});
  return result != -ENODEV;
}

// A task's events wait on an offline CPU. Those of a whole CPU end with it, and cannot be opened
// until it is back.
bool attachment_follow_cpus(struct attachment *attachment) {
  struct event_group *group = attachment->cpu_group;
  const struct rings *rings = attachment->rings;
  struct cpu_list online;
  uint64_t now_ns = clock_now_ns();
  if (!group || now_ns < attachment->cpu_check_ns ||
      cpu_watch_look(&attachment->cpu_watch, &online) < 0)
    return true;
  for (size_t i = group->event_count; i-- > 0;) {
    struct group_event event = group->events[i];
    if (cpu_list_has(&online, rings->all[event.cpu_index].cpu))
      continue;
    group->events[i] = group->events[group->event_count - 1];
    group->events[group->event_count - 1] = event;
    close_last_event(attachment, group);
  }
  struct cpu_list *tried = &attachment->tried_cpus;
  for (size_t i = 0; i < ARRAY_SIZE(tried->words); i++)
    tried->words[i] &= online.words[i];
  for (size_t i = 0; i < group->event_count; i++)
    cpu_list_add(tried, rings->all[group->events[i].cpu_index].cpu);
  for (size_t i = 0; i < rings->cpu_count; i++) {
    unsigned cpu = rings->all[i].cpu;
    if (!cpu_list_has(&online, cpu) || cpu_list_has(tried, cpu) || !open_on_late_cpu(attachment, i))
      continue;
    cpu_list_add(tried, cpu);
    if (loop_should_yield())
      return false;
  }
  attachment->cpu_check_ns = now_ns + CPU_CHECK_MS * NS_PER_MS;
  return true;
}

static void announce(struct attachment *attachment, enum sideband_kind kind,
                     const struct perf_task *task) {
  source_yield_sideband(attachment->source,
                        &(struct sideband){kind, task->pid, task->tid, clock_now_ns()});
}

static void disable_samples(const struct event_group *group) {
  for (size_t i = 0; i < group->event_count; i++)
    if (group->events[i].takes_samples)
      perf_system_disable(group->events[i].fd);
}

static void task_attached(struct attachment *attachment, struct perf_task *task) {
  const struct event_group *old = task->group;
  tasks_set_group(&attachment->tasks, task, newest_group(attachment));
  // Until it is closed its duplicates would fill the rings, and be made up for.
  if (old && !old->members && !attachment->tasks.is_incomplete &&
      rings_have_sideband(attachment->rings))
    disable_samples(old);
  list_remove(&task->link);
  if (task->is_new && !is_held(attachment)) {
    if (task->is_sampled)
      announce(attachment, SIDEBAND_THREAD, task);
    attachment->loading = (struct sideband){SIDEBAND_PROCESS, task->pid, task->tid};
  }
  // It may have started threads and children while it had no events.
  if (task->is_detached && attachment->source->target->inherit &&
      (attachment->tree || (attachment->tree = process_tree_new(true))) &&
      process_tree_add(attachment->tree, task->pid) == 0)
    attachment->rounds_left = LISTING_ROUNDS;
  task->is_own = true;
  task->is_new = task->is_detached = false;
}

static bool is_named_by_target(const struct target *target, uint32_t pid) {
  for (size_t i = 0; i < target->process_count; i++)
    if (target->processes[i].pid == pid)
      return true;
  return false;
}

// Returns -EAGAIN if the capture can do without the task's new group.
static int task_refused(struct attachment *attachment, struct perf_task *task, int result,
                        struct error *error) {
  struct proc_stat stat;
  // A thread that has exited is refused in several ways.
  bool is_gone = result == -ESRCH ||
                 (!error_is_shortage(result) &&
                  (proc_thread_stat_read(task->pid, task->tid, &stat) < 0 || stat.state == 'Z'));
  bool is_forbidden = result == -EACCES || result == -EPERM;
  if (!is_gone && !attachment->is_running &&
      (!is_forbidden || is_named_by_target(attachment->source->target, task->pid))) {
    char subject[32];
    snprintf(subject, sizeof subject, "process %u", task->pid);
    return event_explain(result, subject, true, error);
  }
  list_remove(&task->link);
  if (!is_gone && !task->group)
    source_warn(attachment->source, is_forbidden ? "threads_not_permitted" : "threads_dropped", 1);
  // What is left of the descriptors is for other work.
  if (error_is_shortage(result))
    attachment->tasks.is_incomplete = true;
  if (task->is_detached)
    announce(attachment, SIDEBAND_EXIT, task);
  // One that is listed again must not be counted again.
  if (!task->group && (is_gone || task->is_detached))
    tasks_remove(&attachment->tasks, task);
  return -EAGAIN;
}

// Opening an event waits for its task's exec, which can wait for a file system.
static bool postpone_if_in_exec(struct attachment *attachment, struct perf_task *task) {
  if (attachment->opening || !proc_would_wait(task->tid))
    return false;
  list_remove(&task->link);
  list_append(&attachment->tasks.postponed, &task->link);
  task->is_detached |= !task->group;
  return true;
}

void attachment_retry_postponed(struct attachment *attachment) {
  struct perf_tasks *tasks = &attachment->tasks;
  LIST_FOR_EACH (link, &tasks->postponed) {
    list_remove(link);
    list_append(&tasks->pending, link);
  }
}

int attachment_open_next(struct attachment *attachment, struct error *error) {
  struct perf_tasks *tasks = &attachment->tasks;
  if (attachment->source->target->kind != TARGET_TASKS)
    return open_on_cpus(attachment, error);
  struct perf_task *task = list_is_empty(&tasks->pending)
                               ? NULL
                               : CONTAINER_OF(tasks->pending.next, struct perf_task, link);
  if (attachment->loading.pid && (!task || task->pid != attachment->loading.pid)) {
    if (source_yield_sideband(attachment->source, &attachment->loading) == 0)
      attachment->loading.pid = 0;
    return -EAGAIN;
  }
  if (task && postpone_if_in_exec(attachment, task))
    return -EAGAIN;
  if (task) {
    int result = open_group_next(attachment, task);
    if (result == 0)
      task_attached(attachment, task);
    return result == 0 || result == -EAGAIN ? -EAGAIN
                                            : task_refused(attachment, task, result, error);
  }
  attachment->is_listing = attachment->rounds_left;
  if (attachment->is_listing) {
    attachment_list_next(attachment);
    return -EAGAIN;
  }
  process_tree_free(attachment->tree);
  attachment->tree = NULL;
  if (!attachment->is_running && list_is_empty(&tasks->groups) && list_is_empty(&tasks->unused) &&
      list_is_empty(&tasks->postponed))
    return ERROR(error, -ESRCH, "the target exited before sampling began");
  attachment->is_running = true;
  return 0;
}

void attachment_reattach(struct attachment *attachment, struct perf_task *task) {
  tasks_set_group(&attachment->tasks, task, NULL);
  task->is_new = task->is_detached = true;
  task->is_in_exec = false;
  tasks_ask_for_group(&attachment->tasks, task);
}

static void retime(struct attachment *attachment, struct event_group *group) {
  if (!group->is_swappable) {
    if (period_choose_again(&attachment->policy, group, clock_now_ns()))
      for (size_t i = 0; i < group->event_count; i++)
        if (group->events[i].times_target)
          perf_system_set_period(group->events[i].fd, group->period_ns);
    return;
  }
  struct event_group trial = *group;
  if (group->is_outdated || !period_choose_again(&attachment->policy, &trial, clock_now_ns()))
    return;
  group->is_outdated = attachment->has_outdated_group = true;
  struct perf_task *first = tasks_find(&attachment->tasks, group->first_tid);
  if (first && first->group == group)
    tasks_ask_for_group(&attachment->tasks, first);
}

bool attachment_tend_next(struct attachment *attachment, uint64_t complete_ns) {
  struct perf_tasks *tasks = &attachment->tasks;
  if (!list_is_empty(&tasks->touched)) {
    struct event_group *group = CONTAINER_OF(tasks->touched.next, struct event_group, touched);
    list_remove(&group->touched);
    // Samples are weighed by the last two periods only.
    if (attachment->event->description.weight_is_time && group->retimed_ns < complete_ns)
      retime(attachment, group);
    return true;
  }
  // A child that has copies of its events may have yet to be reported.
  return !tasks->is_incomplete && !list_is_empty(&tasks->unused) &&
         CONTAINER_OF(tasks->unused.next, struct event_group, link)->unused_ns +
                 FORK_MS * NS_PER_MS <
             complete_ns &&
         close_next_of(attachment, &tasks->unused);
}

bool attachment_disable_next(struct attachment *attachment, uint64_t *losses) {
  struct perf_tasks *tasks = &attachment->tasks;
  if (!list_is_empty(&tasks->unused)) {
    struct list *link = tasks->unused.next;
    list_remove(link);
    list_append(&tasks->groups, link);
    return true;
  }
  attachment->disabling = (attachment->disabling ? attachment->disabling : &tasks->groups)->next;
  if (attachment->disabling == &tasks->groups)
    return false;
  const struct event_group *group = CONTAINER_OF(attachment->disabling, struct event_group, link);
  disable_samples(group);
  for (size_t i = 0; losses && i < group->event_count; i++) {
    const struct group_event *event = &group->events[i];
    uint64_t counts[COUNT_WORDS];
    if (event->takes_samples && perf_system_read(event->fd, counts, COUNT_WORDS) == 0)
      losses[event->cpu_index] += counts[COUNT_LOST];
  }
  return true;
}

bool attachment_close_next(struct attachment *attachment) {
  struct perf_tasks *tasks = &attachment->tasks;
  if (close_next_of(attachment, &tasks->groups) || close_next_of(attachment, &tasks->unused))
    return true;
  tasks_free(tasks);
  proc_ids_close(&attachment->threads);
  process_tree_free(attachment->tree);
  attachment->tree = NULL;
  return false;
}
