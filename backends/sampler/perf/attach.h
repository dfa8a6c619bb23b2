// The events of one capture on its target: opened, retimed, disabled and closed a few at a time,
// because there can be two for each of thousands of threads on each CPU.
#pragma once

#include "backends/sampler/cpu_watch.h"
#include "backends/sampler/perf/period.h"
#include "backends/sampler/perf/rings.h"
#include "process/process_tree.h"

struct attachment {
  struct sample_source *source;
  const struct event *event;
  const struct rings *rings;
  struct perf_tasks tasks;
  struct period_policy policy;
  bool has_outdated_group;
  bool is_running; // past the first attach, after which a failure does not end the capture

  // The listing of threads that were there before their process had events.
  struct process_tree *tree;
  struct proc_ids threads;
  uint32_t listed_pid;
  unsigned rounds_left;
  bool found_in_round, is_listing;

  struct event_group *opening; // on the first pending task, or on the CPUs
  size_t cpu_index;
  struct event_group *cpu_group;
  struct cpu_list tried_cpus; // for that group, since each last came online
  struct cpu_watch cpu_watch;
  uint64_t cpu_check_ns;
  struct sideband loading; // a process to announce, unless its pid is 0
  struct list *disabling;

  uint64_t running_ns, lost_samples, lost_sideband; // of the closed events
};

// Returns 0 or -ENOMEM. It must be closed either way.
int attachment_init(struct attachment *attachment, struct sample_source *source,
                    const struct event *event, const struct rings *rings);
// The first listing, which needs no rings. False when it is over.
bool attachment_list_next(struct attachment *attachment);
// Whether the threads that were listed are few enough to spend a second event on sideband.
bool attachment_can_afford_sideband(const struct attachment *attachment);

// Returns 0 once every thread has events or is postponed, and -EAGAIN until then.
int attachment_open_next(struct attachment *attachment, struct error *error);
// Lets it try again the threads that slept in an exec, and that it has passed over.
void attachment_retry_postponed(struct attachment *attachment);
// While a group is half open, no record may be read.
static inline bool attachment_is_amid_group(const struct attachment *attachment) {
  return attachment->opening;
}
// Keeps the events of a cgroup or the machine on the CPUs that are online. False if there is more
// to do.
bool attachment_follow_cpus(struct attachment *attachment);
// For a thread whose events the kernel has taken away.
void attachment_reattach(struct attachment *attachment, struct perf_task *task);

// Each is false when nothing is left.
// Retimes a group, or closes one that has been unused since before `complete_ns`.
bool attachment_tend_next(struct attachment *attachment, uint64_t complete_ns);
// Adds what each CPU has dropped to `losses`, unless that is NULL.
bool attachment_disable_next(struct attachment *attachment, uint64_t *losses);
bool attachment_close_next(struct attachment *attachment);
