#include "backends/probe/governor.h"

#include "base/clock.h"

// Limit: what hits may cost while a group that must go waits for calls to return. Past it: those
// calls are counted as lost.
#define LIMIT_PROBE_CLOSING_MS 20U

enum {
  // The rest of the allowance is for caches, the agent's own work, and error in a hit's cost.
  SPENT_PERCENT = 60,
  STEADY_PERCENT = 75, // of the income, for groups that are never taken out
  WINDOW_MS = 10,
  ADVANCE_MS = 2000, // half of whose income is the most that is advanced
  LEAST_CLOSING_US = 500,
};

static const int64_t burst_ns = LIMIT_PROBE_BURST_MS * NS_PER_MS;
static const uint64_t floor_ns = LIMIT_PROBE_FLOOR_MS * NS_PER_MS;

void probe_governor_init(struct probe_governor *governor, uint32_t slowdown_ppm) {
  *governor = (struct probe_governor){
      slowdown_ppm ? MIN(slowdown_ppm, (uint32_t)PROBE_NO_LIMIT_PPM) : LIMIT_PROBE_SLOWDOWN_PPM,
      (int64_t)floor_ns, floor_ns, .window_ns = WINDOW_MS * NS_PER_MS};
  if (governor->slowdown_ppm == PROBE_NO_LIMIT_PPM)
    governor->balance_ns = burst_ns;
}

// Half an income more still fits the allowance, whether or not it is ever paid back.
void probe_governor_advance(struct probe_governor *governor, uint64_t age_ns,
                            uint64_t duration_ns) {
  uint64_t ahead_ns = MIN(MIN(age_ns, duration_ns ?: UINT64_MAX), ADVANCE_MS * NS_PER_MS);
  uint64_t first_ns = MIN(probe_governor_income_ns(governor, ahead_ns) / 2, (uint64_t)burst_ns / 2);
  if (first_ns > governor->owed_ns) {
    governor->balance_ns += (int64_t)(first_ns - governor->owed_ns);
    governor->owed_ns = first_ns;
  }
}

uint64_t probe_governor_income_ns(const struct probe_governor *governor, uint64_t elapsed_ns) {
  return elapsed_ns / NS_PER_US * governor->slowdown_ppm / 1000 * SPENT_PERCENT / 100;
}

void probe_governor_charge(struct probe_governor *governor, uint64_t cost_ns, uint64_t elapsed_ns) {
  if (governor->slowdown_ppm == PROBE_NO_LIMIT_PPM)
    return;
  governor->elapsed_ns += elapsed_ns;
  governor->balance_ns +=
      (int64_t)probe_governor_income_ns(governor, elapsed_ns) - (int64_t)cost_ns;
  governor->balance_ns = MIN(governor->balance_ns, burst_ns);
}

static uint64_t steady_ns(const struct probe_governor *governor, uint64_t elapsed_ns) {
  return probe_governor_income_ns(governor, elapsed_ns) * STEADY_PERCENT / 100;
}

uint32_t probe_governor_choose(const struct probe_governor *governor, const uint64_t *recent_ns,
                               size_t count) {
  uint64_t total_ns = 0;
  uint32_t chosen = 0;
  for (size_t i = 0; governor->balance_ns < 0 && i < count; i++)
    total_ns += recent_ns[i];
  // In the first second, recent costs are those of less than a second.
  while (total_ns > MIN(steady_ns(governor, NS_PER_S),
                        floor_ns / 2 + steady_ns(governor, governor->elapsed_ns))) {
    size_t dearest = count;
    for (size_t i = 0; i < count; i++)
      if (!(chosen >> i & 1) && (dearest == count || recent_ns[i] > recent_ns[dearest]))
        dearest = i;
    chosen |= 1U << dearest;
    total_ns -= recent_ns[dearest];
  }
  return chosen;
}

uint64_t probe_governor_closing_ns(const struct probe_governor *governor) {
  return MIN(LEAST_CLOSING_US * NS_PER_US +
                 probe_governor_income_ns(governor, governor->elapsed_ns) / 8,
             LIMIT_PROBE_CLOSING_MS * NS_PER_MS);
}

bool probe_governor_may_resume(const struct probe_governor *governor) {
  return governor->balance_ns >= MIN((int64_t)(governor->window_ns + governor->owed_ns), burst_ns);
}

void probe_governor_resume(struct probe_governor *governor) {
  governor->balance_ns -= (int64_t)governor->owed_ns;
  governor->owed_ns = 0;
}
