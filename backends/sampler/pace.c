#include "backends/sampler/pace.h"

#include "base/clock.h"
#include "base/hash.h"
#include <errno.h>

enum {
  // A capture's own budget pays for the agent's time between its turns up to the cost of a wake-up.
  WAKE_COST_US = 150,
  // A process that runs for less than its own event's period is never sampled, and each change of
  // a period forgets the part of it that had passed.
  LONGEST_INHERITED_PERIOD_MS = 2,
  LONGEST_PERIOD_MS = 20,
  // The kernel reports a loss only with its next record.
  LOSS_REPORT_MS = 3000,
  // What a rest has left owing is spread over about this many samples.
  CATCH_UP_SAMPLES = 4,
  // A target that maps code all the time must not wake the agent all the time. But a program that
  // is deleted within a pause cannot be unwound, so a pause is as short as the budgets allow.
  SHORTEST_PAUSE_MS = 2,
  LONGEST_PAUSE_MS = 128,
  PAUSE_CHOICE_MS = 500,
};

// Shares of a budget.
#define USE_THAT_LENGTHENS_PAUSES 0.85
#define USE_THAT_SHORTENS_PAUSES 0.65

int pace_init(struct pace *pace, uint32_t own_ppm, struct event *event, size_t cpu_count,
              bool is_inherited) {
  *pace = (struct pace){.own.ppm = own_ppm,
                        .hz = MAX(event->expected_hz, 1U),
                        .slowdown = 1,
                        .pause_ms = SHORTEST_PAUSE_MS};
  if (!own_ppm && !agent_cpu_budget_ppm())
    return 0;
  pace->kernel_multiple = pace->earlier_kernel_multiple = pace->most_kernel_multiple = 1;
  // By wall clock the cost lies in the switches, so only resting helps.
  pace->most_slowdown = event->description.wall_clock ? 1 : pace->hz;
  if (event->description.weight_is_time && !event->description.wall_clock) {
    uint64_t longest_ms = is_inherited ? LONGEST_INHERITED_PERIOD_MS : LONGEST_PERIOD_MS;
    pace->period_ns = event->description.period_ns;
    pace->most_kernel_multiple = (uint32_t)MAX(longest_ms * NS_PER_MS / pace->period_ns, 1U);
    event->attributes.sample_type |= PERF_SAMPLE_PERIOD;
  }
  pace->lanes = calloc(cpu_count + 1, sizeof *pace->lanes);
  return pace->lanes ? 0 : -ENOMEM;
}

void pace_free(struct pace *pace) {
  free(pace->lanes);
}

void pace_begin_turn(struct pace *pace) {
  if (!pace->own.ppm)
    return;
  uint64_t cpu_ns = clock_cpu_ns();
  pace->pending_cost_ns += MIN(cpu_ns - pace->settled_cpu_ns, WAKE_COST_US * NS_PER_US);
  pace->settled_cpu_ns = cpu_ns;
}

static void pace_obey(struct pace *pace, const struct cpu_budget *budget) {
  if (!budget)
    return;
  pace->rest_until_ns = MAX(pace->rest_until_ns, cpu_budget_rest_until_ns(budget));
  if (budget->hz_limit)
    pace->slowdown = MAX(pace->slowdown, (pace->hz + budget->hz_limit - 1) / budget->hz_limit);
}

static void choose_pause(struct pace *pace, double used, uint64_t now_ns) {
  if (now_ns - pace->pause_chosen_ns < PAUSE_CHOICE_MS * NS_PER_MS)
    return;
  pace->pause_chosen_ns = now_ns;
  if (used > USE_THAT_LENGTHENS_PAUSES)
    pace->pause_ms = MIN(2 * pace->pause_ms, LONGEST_PAUSE_MS);
  else if (used < USE_THAT_SHORTENS_PAUSES)
    pace->pause_ms = MAX(pace->pause_ms / 2, SHORTEST_PAUSE_MS);
}

struct pace_turn pace_end_turn(struct pace *pace, uint64_t now_ns) {
  if (!pace->lanes)
    return (struct pace_turn){0};
  uint64_t held_until_ns = pace->slowdown > 1 ? now_ns : MIN(pace->rest_until_ns, now_ns);
  struct pace_turn turn = {held_until_ns - MIN(held_until_ns, pace->settled_ns)};
  pace->settled_ns = now_ns;
  pace->slowdown = 1;
  if (pace->own.ppm) {
    uint64_t cpu_ns = clock_cpu_ns();
    turn.cost_ns = pace->pending_cost_ns + cpu_ns - pace->settled_cpu_ns;
    cpu_budget_charge(&pace->own, turn.cost_ns, pace->hz, now_ns);
    pace->pending_cost_ns = 0;
    pace->settled_cpu_ns = cpu_ns;
    pace_obey(pace, &pace->own);
  }
  const struct cpu_budget *agent = agent_cpu_budget_settle(pace->hz);
  pace_obey(pace, agent);
  choose_pause(pace, MAX(pace->own.used, agent ? agent->used : 0), now_ns);
  pace->slowdown = MIN(pace->slowdown, pace->most_slowdown);
  return turn;
}

uint64_t pace_take_kernel_period(struct pace *pace, uint64_t now_ns) {
  if (!pace->period_ns)
    return 0;
  // Only doubling makes a change worth its system calls.
  uint32_t wanted = MIN(pace->slowdown, pace->most_kernel_multiple);
  if (wanted >= pace->kernel_multiple && wanted < 2 * pace->kernel_multiple)
    return 0;
  pace->earlier_kernel_multiple = pace->kernel_multiple;
  pace->kernel_multiple = 1U << (31 - __builtin_clz(wanted));
  pace->kernel_changed_ns = now_ns;
  return pace->kernel_multiple * pace->period_ns;
}

uint32_t pace_choose(struct pace *pace, size_t cpu_index, uint64_t time_ns,
                     uint64_t inherited_period) {
  struct pace_lane *lane = &pace->lanes[cpu_index];
  // A clock goes on reporting the period that it was opened with.
  lane->multiple =
      time_ns < pace->kernel_changed_ns ? pace->earlier_kernel_multiple : pace->kernel_multiple;
  if (inherited_period && pace->period_ns)
    lane->multiple = (uint32_t)MAX(inherited_period / pace->period_ns, 1U);
  lane->credit += lane->multiple;
  if (lane->credit < MAX(lane->threshold, 1U))
    return 0;
  int64_t multiple = MAX(MAX(pace->slowdown, lane->multiple), lane->credit / CATCH_UP_SAMPLES);
  multiple = MIN(multiple, INT32_MAX);
  lane->credit -= multiple;
  // Keeping every Nth could fall in step with threads that take turns.
  lane->threshold = 1 + (uint32_t)(hash_u64(++pace->random) % pace->slowdown);
  return (uint32_t)multiple;
}

bool pace_make_up(struct pace *pace, size_t cpu_index, uint64_t count, uint64_t now_ns) {
  if (!pace->rest_until_ns || now_ns > pace->rest_until_ns + LOSS_REPORT_MS * NS_PER_MS)
    return false;
  struct pace_lane *lane = &pace->lanes[cpu_index];
  lane->credit += (int64_t)(MIN(count, UINT32_MAX) * MAX(lane->multiple, 1U));
  return true;
}
