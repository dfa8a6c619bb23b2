// The periods of a clock's events, which give each thread its true share at any rate.
//
// A thread has a timer on each CPU, which starts with a whole period and whose unfinished part is
// lost. So the first sample of each timer weighs half a period more, which is right on average once
// a thread runs for a few periods. To make that so, a group starts with a short period that grows
// with the time that its threads have run, and stays short while its children end soon. The
// throttle thins the extra samples out again.
#pragma once

#include "backends/sampler/perf/tasks.h"
#include "profile/source.h"

enum {
  PERIOD_LEVELS = 11
};

struct period_policy {
  const struct sample_source *source;
  struct perf_tasks *tasks;
  uint64_t shortest_ns; // that the kernel would not throttle
  // Of late: all the time that was sampled, and how much of it each period would have got wrong.
  uint64_t sampled_ns, at_risk_ns[PERIOD_LEVELS], halved_ns;
  size_t exit_level; // the longest period for a group that has children
  uint64_t review_ns, review_pause_ns;
};

void period_init(struct period_policy *policy, const struct sample_source *source,
                 struct perf_tasks *tasks);
// Sets the period of a group that is about to be opened on `task`, which is NULL for CPUs.
void period_choose_first(struct period_policy *policy, struct event_group *group,
                         const struct perf_task *task);
// Whether the group's period is the one that it will keep, unless exits change it.
bool period_is_final(const struct period_policy *policy, const struct event_group *group);
// Sets a group's period anew. True if its events must be told.
bool period_choose_again(struct period_policy *policy, struct event_group *group, uint64_t now_ns);

// The time that a sample stands for. `copied_period_ns` is 0 for an event of the agent's own.
uint64_t period_weigh(struct period_policy *policy, struct event_group *group,
                      struct perf_task *task, size_t cpu_index, uint64_t time_ns,
                      uint64_t copied_period_ns);
void period_note_exit(struct period_policy *policy, const struct perf_task *task, uint64_t time_ns);

// A copy keeps its period for life. Now and then this asks for groups of their own for the threads
// that it does not suit.
void period_review(struct period_policy *policy, uint64_t now_ns);
