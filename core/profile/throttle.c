#include "profile/throttle.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/quantity.h"
#include "proto/request_limits.h"

enum {
  // A capture's own budget pays for the agent's time between its turns up to the cost of a wake-up.
  WAKE_COST_US = 250,
  ASSUMED_HZ = 4000, // for an event with a period and no known rate
  // The kernel reports a loss only with its next record.
  LOSS_REPORT_MS = 3000,
  // What a rest has left owing is spread over about this many samples.
  CATCH_UP_SAMPLES = 4,
  // At a short period a ring fills sooner. At the capture's own it would have held this many.
  SLIGHT_LOSS_SAMPLES = 64,
  // A target that maps code all the time must not wake the agent all the time. But a program that
  // is deleted within a pause cannot be unwound, so a pause is as short as the budgets allow.
  SHORTEST_PAUSE_MS = 2,
  LONGEST_PAUSE_MS = 128,
  PAUSE_CHOICE_MS = 500,
};

// Shares of a budget.
#define USE_THAT_LENGTHENS_PAUSES 0.85
#define USE_THAT_SHORTENS_PAUSES 0.65
// Shares of a period. A program with the capture's own period is seen all round in 50 samples.
#define LEAST_DRIFT 0.02
#define MOST_DRIFT 0.04
#define NEARLY_WHOLE 0.9

double throttle_random(struct throttle *throttle) {
  return (double)(hash_u64(++throttle->random) >> 11) / (double)(UINT64_C(1) << 53);
}

void throttle_init(struct throttle *throttle, uint32_t own_ppm,
                   const sonde_ProfileStarted *description, bool can_thin) {
  bool is_time = description->weight_is_time && description->period_ns;
  *throttle = (struct throttle){.own.ppm = own_ppm,
                                .has_budget = own_ppm || agent_cpu_budget_ppm(),
                                .weight_is_time = is_time,
                                .hz = description->hz ? description->hz : ASSUMED_HZ,
                                .slowdown = 1,
                                .unit = is_time ? description->period_ns : THROTTLE_PARTS,
                                .pause_ms = SHORTEST_PAUSE_MS,
                                .random = hash_u64(clock_now_ns())};
  // By wall clock the cost lies in the switches, so only resting helps.
  throttle->most_slowdown =
      can_thin && !description->wall_clock && throttle->unit <= NS_PER_S ? throttle->hz : 1;
  throttle->drift = LEAST_DRIFT + (MOST_DRIFT - LEAST_DRIFT) * throttle_random(throttle);
}

void throttle_free(struct throttle *throttle) {
  free(throttle->cpus);
}

void throttle_begin_turn(struct throttle *throttle) {
  if (!throttle->own.ppm)
    return;
  uint64_t cpu_ns = clock_cpu_ns();
  throttle->pending_cost_ns += MIN(cpu_ns - throttle->settled_cpu_ns, WAKE_COST_US * NS_PER_US);
  throttle->settled_cpu_ns = cpu_ns;
}

static void throttle_obey(struct throttle *throttle, const struct cpu_budget *budget) {
  if (!budget)
    return;
  throttle->rest_until_ns = MAX(throttle->rest_until_ns, cpu_budget_rest_until_ns(budget));
  if (budget->hz_limit)
    throttle->slowdown =
        MAX(throttle->slowdown, (throttle->hz + budget->hz_limit - 1) / budget->hz_limit);
}

static void choose_pause(struct throttle *throttle, double used, uint64_t now_ns) {
  if (now_ns - throttle->pause_chosen_ns < PAUSE_CHOICE_MS * NS_PER_MS)
    return;
  throttle->pause_chosen_ns = now_ns;
  if (used > USE_THAT_LENGTHENS_PAUSES)
    throttle->pause_ms = MIN(2 * throttle->pause_ms, LONGEST_PAUSE_MS);
  else if (used < USE_THAT_SHORTENS_PAUSES)
    throttle->pause_ms = MAX(throttle->pause_ms / 2, SHORTEST_PAUSE_MS);
}

uint64_t throttle_held_ns(const struct throttle *throttle, uint64_t now_ns) {
  uint64_t until_ns = throttle->slowdown > 1 ? now_ns : MIN(throttle->rest_until_ns, now_ns);
  return until_ns - MIN(until_ns, throttle->settled_ns);
}

struct throttle_turn throttle_end_turn(struct throttle *throttle, uint64_t now_ns) {
  if (!throttle->has_budget)
    return (struct throttle_turn){0};
  struct throttle_turn turn = {throttle_held_ns(throttle, now_ns)};
  throttle->settled_ns = now_ns;
  throttle->slowdown = 1;
  throttle->own.window_samples += throttle->kept;
  agent_cpu_budget_count(throttle->kept);
  throttle->kept = 0;
  if (throttle->own.ppm) {
    uint64_t cpu_ns = clock_cpu_ns();
    turn.cost_ns = throttle->pending_cost_ns + cpu_ns - throttle->settled_cpu_ns;
    cpu_budget_charge(&throttle->own, turn.cost_ns, throttle->hz, now_ns);
    throttle->pending_cost_ns = 0;
    throttle->settled_cpu_ns = cpu_ns;
    throttle_obey(throttle, &throttle->own);
  }
  const struct cpu_budget *agent = agent_cpu_budget_settle(throttle->hz);
  throttle_obey(throttle, agent);
  choose_pause(throttle, MAX(throttle->own.used, agent ? agent->used : 0), now_ns);
  throttle->slowdown = MIN(throttle->slowdown, throttle->most_slowdown);
  return turn;
}

uint64_t throttle_period_ns(const struct throttle *throttle, uint64_t longest_ns) {
  uint64_t period_ns = throttle->unit;
  for (uint32_t times = 2; times <= throttle->slowdown && period_ns <= longest_ns / 2; times *= 2)
    period_ns *= 2;
  return period_ns - (uint64_t)((double)period_ns * throttle->drift);
}

// NULL when out of memory.
static struct throttle_cpu *cpu_state(struct throttle *throttle, uint32_t cpu) {
  size_t known = throttle->cpu_capacity;
  if (UNLIKELY(cpu >= known)) {
    if (cpu >= LIMIT_CPUS || ARRAY_RESERVE(throttle->cpus, throttle->cpu_capacity, cpu + 1U) < 0)
      return NULL;
    for (size_t i = known; i < throttle->cpu_capacity; i++)
      throttle->cpus[i] = (struct throttle_cpu){0, throttle->unit, throttle->unit};
  }
  return &throttle->cpus[cpu];
}

// Small amounts add up until one is kept. Keeping every Nth could fall in step with threads that
// take turns, so the place within each stride is drawn.
static bool choose_among_many(struct throttle *throttle, uint64_t amount, uint64_t stride) {
  throttle->credit += (int64_t)amount;
  if (throttle->credit <= throttle->threshold)
    return false;
  throttle->credit -= (int64_t)stride;
  throttle->threshold = (int64_t)((double)stride * throttle_random(throttle));
  return true;
}

uint32_t throttle_choose(struct throttle *throttle, uint32_t cpu, uint64_t weight) {
  uint64_t amount = throttle->weight_is_time ? MIN(weight, INT64_MAX / 2) : THROTTLE_PARTS;
  struct throttle_cpu *state = cpu_state(throttle, cpu);
  uint64_t stride = throttle->unit * throttle->slowdown;
  if (LIKELY(state)) {
    uint64_t paid = state->owed > stride ? state->owed / CATCH_UP_SAMPLES : state->owed;
    // A single large one, such as a thread's first, says nothing of those that may be dropped.
    state->usual_amount = state->usual_amount / 4 * 3 + MIN(amount, state->last_amount) / 4;
    state->last_amount = amount;
    state->owed -= paid;
    amount += paid;
  }
  uint32_t multiple;
  if (amount >= stride) {
    double exact = (double)amount / (double)throttle->unit;
    multiple = (uint32_t)MIN(exact + throttle_random(throttle), INT32_MAX);
  } else if ((double)amount >= NEARLY_WHOLE * (double)stride) {
    // Adding up would leave out the same part of each cycle of a program with that period.
    multiple = throttle_random(throttle) * (double)stride < (double)amount ? throttle->slowdown : 0;
  } else {
    multiple = choose_among_many(throttle, amount, stride) ? throttle->slowdown : 0;
  }
  throttle->kept += multiple != 0;
  return multiple;
}

uint64_t throttle_make_up(struct throttle *throttle, uint32_t cpu, uint64_t count,
                          uint64_t now_ns) {
  struct throttle_cpu *state = cpu_state(throttle, cpu);
  if (!state || !count)
    return count;
  double share = (double)state->usual_amount / (double)throttle->unit;
  bool is_short = share < NEARLY_WHOLE;
  double samples = (double)MIN(count, UINT32_MAX) * share;
  bool has_rested =
      throttle->rest_until_ns && now_ns <= throttle->rest_until_ns + LOSS_REPORT_MS * NS_PER_MS;
  if (!has_rested && !(is_short && samples <= SLIGHT_LOSS_SAMPLES))
    return is_short ? (uint64_t)samples : count;
  state->owed = (uint64_t)MIN((double)state->owed + samples * (double)throttle->unit,
                              (double)(INT64_MAX / 2));
  return 0;
}
