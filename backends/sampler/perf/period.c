#include "backends/sampler/perf/period.h"

#include "base/clock.h"
#include "profile/throttle.h"

// Limit: the shortest period that the perf source takes for threads that end soon; twice this in a
// recorder. Past it: their time is missing from the coverage.
#define LIMIT_PERF_SHORTEST_PERIOD_US 125U

enum {
  // What a budget may lengthen a period to. Each change forgets the part of it that had passed.
  LONGEST_INHERITED_PERIOD_MS = 8,
  LONGEST_PERIOD_MS = 20,
  // The first period is no shorter than that of the default rate, unless there are many threads.
  FIRST_PERIOD_US = 1100,
  FIRST_PERIOD_OF_MANY_US = 250,
  MANY_THREADS = 32,
  SAMPLES_FOR_EACH_TIMER = 4,
  MOST_TIMERS_IN_USE = 8,
  // The share of the time that may be at risk is one in this many, of no less than the second.
  RISK_SHARE = 50,
  LEAST_SAMPLED_MS = 200,
  HALF_LIFE_S = 20,
  // Threads that all live alike would be sampled at the same ages, were their periods the same.
  REDRAW_MS = 30,
  FIRST_REVIEW_MS = 500,
  LAST_REVIEW_MS = 32000,
  REVIEW_RISK_SHARE = 10,
  NEEDLESS_SAMPLES = 256,
};

#define REDRAWN_SHARE 0.3

static uint64_t level_ns(size_t level) {
  return LIMIT_PERF_SHORTEST_PERIOD_US * NS_PER_US << level;
}

void period_init(struct period_policy *policy, const struct sample_source *source,
                 struct perf_tasks *tasks) {
  uint64_t now_ns = clock_now_ns();
  long most_hz = proc_sysctl("kernel/perf_event_max_sample_rate", INT32_MAX);
  *policy = (struct period_policy){source,
                                   tasks,
                                   NS_PER_S / (uint64_t)MAX(most_hz, 1),
                                   .halved_ns = now_ns,
                                   .exit_level = PERIOD_LEVELS - 1,
                                   .review_ns = now_ns + FIRST_REVIEW_MS * NS_PER_MS,
                                   .review_pause_ns = FIRST_REVIEW_MS * NS_PER_MS};
}

static uint64_t longest_ns(const struct period_policy *policy) {
  const struct target *target = policy->source->target;
  bool is_inherited = target->kind == TARGET_TASKS && target->inherit;
  return (is_inherited ? LONGEST_INHERITED_PERIOD_MS : LONGEST_PERIOD_MS) * NS_PER_MS;
}

// The throttle's period, halved until it is within `limit_ns`.
static uint64_t period_within(const struct period_policy *policy, uint64_t limit_ns) {
  uint64_t period_ns = throttle_period_ns(policy->source->throttle, longest_ns(policy));
  while (period_ns > limit_ns && period_ns / 4 >= policy->shortest_ns)
    period_ns /= 2;
  return MAX(period_ns, policy->shortest_ns);
}

// The longest period for a thread that has run so long.
static uint64_t ramp_ns(const struct period_policy *policy, uint64_t sampled_ns) {
  bool are_many = policy->tasks->by_tid.count >= MANY_THREADS && !policy->source->is_background;
  uint64_t timers = MIN(MAX(policy->tasks->cpu_count, 2U), (size_t)MOST_TIMERS_IN_USE);
  return MAX((are_many ? FIRST_PERIOD_OF_MANY_US : FIRST_PERIOD_US) * NS_PER_US,
             sampled_ns / (SAMPLES_FOR_EACH_TIMER * timers));
}

void period_choose_first(struct period_policy *policy, struct event_group *group,
                         const struct perf_task *task) {
  bool has_own = task && task->is_own;
  group->sampled_ns = task ? task->sampled_ns : 0;
  group->ramp_ns = !task     ? UINT64_MAX
                   : has_own ? task->group->ramp_ns
                             : ramp_ns(policy, task->sampled_ns);
  group->period_ns = group->level_ns = period_within(policy, group->ramp_ns);
  group->earlier_period_ns = has_own ? task->group->period_ns : group->period_ns;
  group->retimed_ns = group->opened_ns;
  group->timing = 1;
}

bool period_is_final(const struct period_policy *policy, const struct event_group *group) {
  const struct throttle *throttle = policy->source->throttle;
  bool may_slow = throttle->has_budget && throttle->most_slowdown > 1 &&
                  throttle->unit <= longest_ns(policy) / 2;
  return !may_slow && group->period_ns == period_within(policy, UINT64_MAX);
}

// It gets shorter at once, but longer only with room to spare.
static void follow_exits(struct period_policy *policy, uint64_t now_ns) {
  if (now_ns - policy->halved_ns >= HALF_LIFE_S * NS_PER_S) {
    policy->halved_ns = now_ns;
    policy->sampled_ns /= 2;
    for (size_t i = 0; i < PERIOD_LEVELS; i++)
      policy->at_risk_ns[i] /= 2;
  }
  uint64_t allowed_ns = (policy->sampled_ns + LEAST_SAMPLED_MS * NS_PER_MS) / RISK_SHARE;
  size_t *level = &policy->exit_level;
  while (*level > policy->source->is_background && policy->at_risk_ns[*level] > allowed_ns)
    --*level;
  while (*level + 1 < PERIOD_LEVELS && policy->at_risk_ns[*level + 1] <= allowed_ns / 2)
    ++*level;
}

bool period_choose_again(struct period_policy *policy, struct event_group *group, uint64_t now_ns) {
  follow_exits(policy, now_ns);
  group->ramp_ns =
      MAX(group->ramp_ns, ramp_ns(policy, group->sampled_ns / MAX(group->members, 1U)));
  uint64_t own_ns = period_within(policy, group->ramp_ns);
  uint64_t wanted_ns = group->has_children && policy->exit_level + 1 < PERIOD_LEVELS
                           ? MIN(own_ns, period_within(policy, level_ns(policy->exit_level)))
                           : own_ns;
  bool is_for_exits = wanted_ns < own_ns;
  // Halving and doubling can differ in the last digits.
  bool is_same = wanted_ns < group->level_ns * 3 / 2 && group->level_ns < wanted_ns * 3 / 2;
  if (is_same && !(is_for_exits && now_ns - group->retimed_ns >= REDRAW_MS * NS_PER_MS))
    return false;
  double change =
      is_for_exits ? REDRAWN_SHARE * (2 * throttle_random(policy->source->throttle) - 1) : 0;
  group->earlier_period_ns = group->period_ns;
  group->level_ns = wanted_ns;
  group->period_ns = is_for_exits ? (uint64_t)((double)wanted_ns * (1 + change)) : wanted_ns;
  group->retimed_ns = now_ns;
  group->timing = (uint8_t)(group->timing % UINT8_MAX + 1);
  return true;
}

uint64_t period_weigh(struct period_policy *policy, struct event_group *group,
                      struct perf_task *task, size_t cpu_index, uint64_t time_ns,
                      uint64_t copied_period_ns) {
  bool is_earlier = !copied_period_ns && time_ns < group->retimed_ns;
  // A clock goes on reporting the period that it was opened with.
  uint64_t period_ns = copied_period_ns ? copied_period_ns
                       : is_earlier     ? group->earlier_period_ns
                                        : group->period_ns;
  uint64_t weight_ns = period_ns;
  if (task) {
    uint8_t timing = copied_period_ns ? 1 : group->timing;
    if (!is_earlier && task->timings[cpu_index] != timing) {
      task->timings[cpu_index] = timing;
      weight_ns += period_ns / 2;
    }
    task->period_ns = period_ns;
    task->sampled_ns += weight_ns;
  }
  group->sampled_ns += weight_ns;
  policy->sampled_ns += weight_ns;
  tasks_touch(policy->tasks, group);
  return weight_ns;
}

void period_note_exit(struct period_policy *policy, const struct perf_task *task,
                      uint64_t time_ns) {
  if (!task->born_ns || !task->is_sampled)
    return;
  uint64_t life_ns = time_ns - MIN(time_ns, task->born_ns);
  uint64_t ran_ns = MIN(life_ns, task->sampled_ns ? task->sampled_ns : task->period_ns / 2);
  for (size_t i = 0; i < PERIOD_LEVELS; i++)
    policy->at_risk_ns[i] += ran_ns < 2 * level_ns(i)                        ? ran_ns
                             : ran_ns < SAMPLES_FOR_EACH_TIMER * level_ns(i) ? ran_ns / 4
                                                                             : 0;
}

static bool has_lasting_copy(const struct perf_task *task, uint64_t now_ns) {
  return task->group && task->is_sampled && !task->is_own &&
         task->born_ns + FIRST_REVIEW_MS * NS_PER_MS / 2 < now_ns;
}

static bool is_too_seldom(const struct period_policy *policy, const struct perf_task *task) {
  return task->sampled_ns < 2 * task->period_ns && task->period_ns > 2 * ramp_ns(policy, 0);
}

static bool is_too_often(const struct period_policy *policy, const struct perf_task *task) {
  return task->sampled_ns > NEEDLESS_SAMPLES * task->period_ns &&
         task->period_ns * 3 / 2 < period_within(policy, ramp_ns(policy, task->sampled_ns));
}

// Copies that cost too much end only with their group, so all of its members must leave it.
void period_review(struct period_policy *policy, uint64_t now_ns) {
  struct perf_tasks *tasks = policy->tasks;
  if (now_ns < policy->review_ns || tasks->is_incomplete)
    return;
  const struct event_group *costly = NULL;
  uint64_t at_risk_ns = 0;
  TABLE_FOR_EACH (entry, &tasks->by_tid) {
    const struct perf_task *task = entry->value;
    if (has_lasting_copy(task, now_ns) && is_too_seldom(policy, task))
      at_risk_ns += task->period_ns / 2;
    else if (has_lasting_copy(task, now_ns) && is_too_often(policy, task))
      costly = task->group;
  }
  bool is_risky =
      at_risk_ns > (policy->sampled_ns + LEAST_SAMPLED_MS * NS_PER_MS) / REVIEW_RISK_SHARE;
  if (costly || is_risky) {
    TABLE_FOR_EACH (entry, &tasks->by_tid) {
      struct perf_task *task = entry->value;
      if ((costly && task->group == costly) ||
          (is_risky && has_lasting_copy(task, now_ns) && is_too_seldom(policy, task)))
        tasks_ask_for_group(tasks, task);
    }
    policy->review_pause_ns = MIN(2 * policy->review_pause_ns, LAST_REVIEW_MS * NS_PER_MS);
  }
  policy->review_ns = now_ns + policy->review_pause_ns;
}
