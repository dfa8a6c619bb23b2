#include "backends/sampler/pace.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/quantity.h"
#include <errno.h>

enum {
  // A capture's own budget pays for the agent's time between its turns up to the cost of a wake-up.
  WAKE_COST_US = 250,
  // A process that runs for less than its own event's period is never sampled, and each change of
  // a period forgets the part of it that had passed.
  LONGEST_INHERITED_PERIOD_MS = 8,
  LONGEST_PERIOD_MS = 20,
  // An exit loses half a period on average, which is then a twentieth of the time.
  SAMPLES_FOR_EACH_EXIT = 10,
  SHORTEST_PERIOD_US = 500,
  FEW_EXITS = 8,
  EXITS_WINDOW_S = 30,
  // The period is lengthened only if this much of a budget's time pays for the system calls.
  RETIMING_MS = 500,
  RETIMING_COST_US = 2,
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

static uint32_t power_of_two_within(uint64_t value) {
  return 1U << (31 - __builtin_clz((uint32_t)MIN(MAX(value, 1U), UINT32_MAX)));
}

int pace_init(struct pace *pace, uint32_t own_ppm, struct event *event, size_t cpu_count,
              bool is_inherited) {
  *pace = (struct pace){.own.ppm = own_ppm,
                        .hz = MAX(event->expected_hz, 1U),
                        .slowdown = 1,
                        .parts_for_exits = UINT32_MAX,
                        .is_inherited = is_inherited,
                        .pause_ms = SHORTEST_PAUSE_MS};
  if (!own_ppm && !agent_cpu_budget_ppm())
    return 0;
  pace->kernel_parts = pace->earlier_kernel_parts = PACE_PARTS;
  pace->least_kernel_parts = pace->most_kernel_parts = PACE_PARTS;
  // By wall clock the cost lies in the switches, so only resting helps.
  pace->most_slowdown = event->description.wall_clock ? 1 : pace->hz;
  if (event->description.weight_is_time && !event->description.wall_clock) {
    uint64_t longest_ms = is_inherited ? LONGEST_INHERITED_PERIOD_MS : LONGEST_PERIOD_MS;
    pace->period_ns = event->description.period_ns;
    pace->most_kernel_parts *= power_of_two_within(longest_ms * NS_PER_MS / pace->period_ns);
    event->attributes.sample_type |= PERF_SAMPLE_PERIOD;
  }
  pace->lanes = calloc(cpu_count + 1, sizeof *pace->lanes);
  return pace->lanes ? 0 : -ENOMEM;
}

void pace_free(struct pace *pace) {
  free(pace->lanes);
}

bool pace_allow_short_periods(struct pace *pace) {
  if (!pace->is_inherited || !pace->period_ns)
    return false;
  uint64_t parts = 2 * SHORTEST_PERIOD_US * NS_PER_US * PACE_PARTS / pace->period_ns;
  pace->least_kernel_parts = power_of_two_within(MIN(parts, PACE_PARTS));
  return pace->least_kernel_parts < PACE_PARTS;
}

void pace_attached(struct pace *pace, size_t event_count) {
  uint64_t ppm = cpu_budget_tightest_ppm(pace->own.ppm);
  if (event_count * RETIMING_COST_US * NS_PER_US > RETIMING_MS * NS_PER_MS * ppm / PPM_PER_WHOLE)
    pace->most_kernel_parts = PACE_PARTS;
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

uint64_t pace_held_ns(const struct pace *pace, uint64_t now_ns) {
  uint64_t until_ns = pace->slowdown > 1 ? now_ns : MIN(pace->rest_until_ns, now_ns);
  return until_ns - MIN(until_ns, pace->settled_ns);
}

struct pace_turn pace_end_turn(struct pace *pace, uint64_t now_ns) {
  if (!pace->lanes)
    return (struct pace_turn){0};
  struct pace_turn turn = {pace_held_ns(pace, now_ns)};
  pace->settled_ns = now_ns;
  pace->slowdown = 1;
  pace->own.window_samples += pace->kept;
  agent_cpu_budget_count(pace->kept);
  pace->kept = 0;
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

// The period gets shorter at once, but longer only by more than a step.
static void follow_exits(struct pace *pace, uint64_t now_ns) {
  uint64_t samples = SAMPLES_FOR_EACH_EXIT * MAX(pace->exits, FEW_EXITS);
  uint32_t parts = MAX(power_of_two_within(pace->taken_parts / samples), pace->least_kernel_parts);
  bool are_many = pace->exits >= FEW_EXITS;
  if (parts / 2 > pace->parts_for_exits || (are_many && parts < pace->parts_for_exits))
    pace->parts_for_exits = parts;
  if (now_ns - pace->exits_since_ns < EXITS_WINDOW_S * NS_PER_S)
    return;
  if (!are_many)
    pace->parts_for_exits = UINT32_MAX;
  pace->exits_since_ns = now_ns;
  pace->exits = pace->taken_parts = 0;
}

uint64_t pace_take_kernel_period(struct pace *pace, uint64_t now_ns) {
  if (!pace->period_ns)
    return 0;
  if (pace->is_inherited)
    follow_exits(pace, now_ns);
  // Only doubling makes a change worth its system calls.
  uint32_t wanted = power_of_two_within(MIN((uint64_t)pace->slowdown * PACE_PARTS,
                                            MIN(pace->most_kernel_parts, pace->parts_for_exits)));
  if (wanted == pace->kernel_parts)
    return 0;
  pace->earlier_kernel_parts = pace->kernel_parts;
  pace->kernel_parts = wanted;
  pace->kernel_changed_ns = now_ns;
  return wanted * pace->period_ns / PACE_PARTS;
}

uint32_t pace_choose(struct pace *pace, size_t cpu_index, uint64_t time_ns,
                     uint64_t inherited_period) {
  struct pace_lane *lane = &pace->lanes[cpu_index];
  // A clock goes on reporting the period that it was opened with.
  lane->parts = time_ns < pace->kernel_changed_ns ? pace->earlier_kernel_parts : pace->kernel_parts;
  if (inherited_period && pace->period_ns)
    lane->parts =
        (uint32_t)MAX((inherited_period * PACE_PARTS + pace->period_ns / 2) / pace->period_ns, 1U);
  lane->credit += lane->parts;
  pace->taken_parts += lane->parts;
  if (lane->credit < MAX(lane->threshold, 1U))
    return 0;
  int64_t multiple = MAX(MAX(pace->slowdown, lane->parts / PACE_PARTS),
                         lane->credit / PACE_PARTS / CATCH_UP_SAMPLES);
  multiple = MIN(multiple, INT32_MAX);
  lane->credit -= multiple * PACE_PARTS;
  pace->kept++;
  // Keeping every Nth could fall in step with threads that take turns.
  lane->threshold =
      1 + (uint32_t)(hash_u64(++pace->random) % ((uint64_t)pace->slowdown * PACE_PARTS));
  return (uint32_t)multiple;
}

bool pace_make_up(struct pace *pace, size_t cpu_index, uint64_t count, uint64_t now_ns) {
  struct pace_lane *lane = &pace->lanes[cpu_index];
  uint64_t parts = MIN(count, UINT32_MAX) * (lane->parts ? lane->parts : pace->kernel_parts);
  bool has_rested =
      pace->rest_until_ns && now_ns <= pace->rest_until_ns + LOSS_REPORT_MS * NS_PER_MS;
  // At a short period the rings fill sooner, but with samples of which few would have been kept.
  bool is_slight =
      lane->parts && lane->parts < PACE_PARTS && parts <= (uint64_t)CATCH_UP_SAMPLES * PACE_PARTS;
  if (!has_rested && !is_slight)
    return false;
  lane->credit += (int64_t)parts;
  pace->taken_parts += parts;
  return true;
}
