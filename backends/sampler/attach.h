// The events of one capture on its target: opened, disabled and closed a few at a time, because
// there can be two for each of thousands of threads on each CPU.
#pragma once

#include "backends/sampler/rings.h"
#include "backends/sampler/wall.h"
#include "base/table.h"
#include "process/target.h"
#include "profile/tracker.h"

struct attachment {
  const struct event *event;
  const struct rings *rings;
  struct target *target;
  struct tracker *tracker;
  struct wall *wall;        // NULL unless the capture is by wall clock
  bool must_reach_children; // with a new period

  struct attached_event *events;
  size_t event_count, event_capacity, disabled_count, counted_count;
  uint64_t new_period; // 0, or one that the events from `retimed_count` on have yet to get
  size_t retimed_count;

  size_t process_index, cpu_index;
  unsigned round;      // of listing the process's threads
  bool found_in_round; // so another is needed
  bool may_see_twice;  // see struct reader
  uint32_t tid, live_tid;
  struct proc_ids threads;
  struct table seen_tids;

  uint64_t running_ns, lost_samples, lost_history; // of the closed events
};

// Whether the target is small enough to spend a second event on history.
bool attach_can_afford_history(const struct target *target);

void attachment_init(struct attachment *attachment, const struct event *event,
                     const struct rings *rings, struct target *target, struct tracker *tracker);
// -EAGAIN until everything is attached.
int attachment_open_next(struct attachment *attachment, struct error *error);
// Each is false when nothing is left.
bool attachment_retime_next(struct attachment *attachment);
bool attachment_disable_next(struct attachment *attachment);
// Adds one event's dropped samples to those of its CPU, in `losses`.
bool attachment_count_losses_next(struct attachment *attachment, uint64_t *losses);
bool attachment_close_next(struct attachment *attachment);
void attachment_free(struct attachment *attachment);
