#include "backends/sampler/attach.h"

#include "backends/sampler/perf_system.h"
#include "base/array.h"
#include "proto/request_limits.h"
#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>

enum {
  // A thread that starts during a listing inherits events only if its creator already had them,
  // so the threads are listed again until no new one turns up.
  LISTING_ROUNDS = 4
};

// What reading an event gives, after its value.
enum {
  COUNT_RUNNING_NS = 1,
  COUNT_LOST,
  COUNT_WORDS,
};

struct attached_event {
  int fd;
  uint32_t cpu_index;
  bool takes_samples, times_target;
};

bool attach_can_afford_history(const struct target *target) {
  uint64_t threads = 0;
  for (size_t i = 0; i < target->process_count; i++) {
    uint64_t count = 1;
    proc_status_number(target->processes[i].pid, "Threads", false, &count);
    threads += count;
  }
  struct rlimit limit;
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         threads * (uint64_t)sysconf(_SC_NPROCESSORS_CONF) * 4 <= limit.rlim_cur;
}

void attachment_init(struct attachment *attachment, const struct event *event,
                     const struct rings *rings, struct target *target, struct tracker *tracker) {
  *attachment = (struct attachment){event, rings, target, tracker, .threads.fd = -1};
}

static int open_event(struct attachment *attachment, struct perf_event_attr attributes, int pid,
                      const struct ring *ring) {
  const struct target *target = attachment->target;
  if (ARRAY_RESERVE(attachment->events, attachment->event_capacity, attachment->event_count + 1) <
      0)
    return -ENOMEM;
  attributes.disabled = attributes.enable_on_exec = target->at_exec;
  AUTO_CLOSE int fd = perf_system_open(&attributes, pid, (int)ring->cpu,
                                       target->kind == TARGET_CGROUP ? PERF_FLAG_PID_CGROUP : 0);
  int result = fd < 0 ? fd : perf_system_redirect(fd, ring->fd);
  if (result == 0)
    attachment->events[attachment->event_count++] = (struct attached_event){
        fd_take(&fd), (uint32_t)attachment->cpu_index, attributes.sample_stack_user != 0,
        attributes.sample_stack_user == LIMIT_STACK_COPY_BYTES};
  return result;
}

// A thread that is not sampled, or that is on a CPU that is not, still changes the mappings.
static int open_on_cpu(struct attachment *attachment, int pid, bool is_sampled) {
  const struct rings *rings = attachment->rings;
  const struct ring *ring = &rings->all[attachment->cpu_index];
  is_sampled = is_sampled && cpu_list_has(&attachment->target->cpus, ring->cpu);
  bool is_task = attachment->target->kind == TARGET_TASKS;
  struct perf_event_attr samples = attachment->event->attributes, history = event_dummy();
  samples.inherit = is_task && attachment->target->inherit;
  history.inherit = is_task;
  // If a child has copies of all of a thread's events, the kernel swaps the two sets at a switch.
  // The originals then end with the child, and no longer take a new period. This one is not copied.
  if (attachment->must_reach_children && is_sampled && !attachment->cpu_index) {
    int result = open_event(attachment, event_dummy(), pid, ring);
    if (result < 0)
      return result;
  }
  if (is_sampled && !rings_have_history(rings) && samples.inherit == history.inherit) {
    event_add_history(&samples);
    return open_event(attachment, samples, pid, ring);
  }
  event_add_history(&history);
  int result = open_event(attachment, history, pid,
                          rings_have_history(rings) ? ring + rings->cpu_count : ring);
  if (result < 0 || !is_sampled)
    return result;
  result = open_event(attachment, samples, pid, ring);
  if (result < 0 || !attachment->wall || !attachment->event->description.kernel_frames)
    return result;
  struct perf_event_attr switches = event_for_switches(attachment->event);
  switches.inherit = samples.inherit;
  return open_event(attachment, switches, pid, ring);
}

static int open_next_cpu(struct attachment *attachment, struct error *error) {
  const struct target *target = attachment->target;
  if (attachment->cpu_index == attachment->rings->cpu_count)
    return 0;
  int result =
      open_on_cpu(attachment, target->kind == TARGET_CGROUP ? target->cgroup_fd : -1, true);
  attachment->cpu_index++;
  if (result == 0 || result == -ENODEV)
    return -EAGAIN;
  if (result == -ENOENT && target->kind == TARGET_CGROUP)
    return ERROR(
        error, result,
        "the cgroup is gone, or lacks the perf_event controller; if no controller has been "
        "enabled since boot, write +pids to /sys/fs/cgroup/cgroup.subtree_control");
  return event_explain(result, target->kind == TARGET_CGROUP ? "a cgroup" : "the whole machine",
                       false, error);
}

static int open_thread_on_next_cpu(struct attachment *attachment, uint32_t pid,
                                   struct error *error) {
  uint32_t tid = attachment->tid;
  int result = open_on_cpu(attachment, (int)tid, target_has_thread(attachment->target, tid));
  struct proc_stat stat;
  // A thread that has exited is refused in several ways.
  if (result < 0 && (result == -ESRCH || (result != -EMFILE &&
                                          (proc_stat_read(tid, &stat) < 0 || stat.state == 'Z')))) {
    attachment->tid = 0;
    return -EAGAIN;
  }
  if (result < 0 && result != -ENODEV) {
    char subject[32];
    snprintf(subject, sizeof subject, "process %u", pid);
    return event_explain(result, subject, true, error);
  }
  if (++attachment->cpu_index == attachment->rings->cpu_count) {
    tracker_thread(attachment->tracker, pid, tid);
    if (attachment->wall && !attachment->target->at_exec &&
        target_has_thread(attachment->target, tid))
      wall_add_thread(attachment->wall, pid, tid);
    attachment->live_tid = tid;
    attachment->tid = 0;
  }
  return -EAGAIN;
}

// Chooses the next thread to attach to. False when the process has no more.
static bool choose_thread(struct attachment *attachment, uint32_t pid) {
  if (attachment->threads.fd < 0) {
    if (attachment->round == LISTING_ROUNDS || (attachment->round && !attachment->found_in_round) ||
        proc_ids_open(&attachment->threads, pid) < 0)
      return false;
    attachment->round++;
    attachment->found_in_round = false;
  }
  uint32_t tid = proc_ids_next(&attachment->threads);
  if (!tid) {
    proc_ids_close(&attachment->threads);
  } else if (!table_get(&attachment->seen_tids, tid) &&
             table_put(&attachment->seen_tids, tid, attachment) == 0) {
    // Even the first listing is read in pieces, and so can hold a thread born after an attach.
    attachment->may_see_twice |= attachment->event_count != 0;
    attachment->found_in_round = true;
    attachment->tid = tid;
    attachment->cpu_index = 0;
  }
  return true;
}

int attachment_open_next(struct attachment *attachment, struct error *error) {
  const struct target *target = attachment->target;
  if (target->kind != TARGET_TASKS)
    return open_next_cpu(attachment, error);
  if (attachment->process_index == target->process_count) {
    table_free(&attachment->seen_tids);
    return attachment->event_count
               ? 0
               : ERROR(error, -ESRCH, "the target exited before sampling began");
  }
  uint32_t pid = target->processes[attachment->process_index].pid;
  if (attachment->tid)
    return open_thread_on_next_cpu(attachment, pid, error);
  if (choose_thread(attachment, pid))
    return -EAGAIN;

  // Its files are opened now, while they are sure to be there. Changes made since its events were
  // opened are in the rings, and will be applied on top.
  struct thread *thread = attachment->live_tid && !target->at_exec
                              ? tracker_thread(attachment->tracker, pid, attachment->live_tid)
                              : NULL;
  if (!thread || tracker_load(attachment->tracker, thread) == 0) {
    attachment->process_index++;
    attachment->round = attachment->live_tid = 0;
  }
  return -EAGAIN;
}

bool attachment_retime_next(struct attachment *attachment) {
  if (!attachment->new_period || !attachment->event_count)
    return false;
  const struct attached_event *event = &attachment->events[attachment->retimed_count++];
  if (event->times_target)
    perf_system_set_period(event->fd, attachment->new_period);
  if (attachment->retimed_count == attachment->event_count)
    attachment->new_period = attachment->retimed_count = 0;
  return true;
}

bool attachment_disable_next(struct attachment *attachment) {
  if (attachment->disabled_count >= attachment->event_count)
    return false;
  const struct attached_event *event = &attachment->events[attachment->disabled_count++];
  if (event->takes_samples)
    perf_system_disable(event->fd);
  return true;
}

bool attachment_count_losses_next(struct attachment *attachment, uint64_t *losses) {
  if (attachment->counted_count >= attachment->event_count)
    return false;
  const struct attached_event *event = &attachment->events[attachment->counted_count++];
  uint64_t counts[COUNT_WORDS];
  if (event->takes_samples && perf_system_read(event->fd, counts, COUNT_WORDS) == 0)
    losses[event->cpu_index] += counts[COUNT_LOST];
  return true;
}

bool attachment_close_next(struct attachment *attachment) {
  if (!attachment->event_count)
    return false;
  const struct attached_event *event = &attachment->events[--attachment->event_count];
  uint64_t counts[COUNT_WORDS];
  if (perf_system_read(event->fd, counts, ARRAY_SIZE(counts)) == 0) {
    *(event->takes_samples ? &attachment->lost_samples : &attachment->lost_history) +=
        counts[COUNT_LOST];
    attachment->running_ns += event->times_target ? counts[COUNT_RUNNING_NS] : 0;
  }
  close(event->fd);
  return true;
}

void attachment_free(struct attachment *attachment) {
  while (attachment_close_next(attachment))
    continue;
  free(attachment->events);
  proc_ids_close(&attachment->threads);
  table_free(&attachment->seen_tids);
}
