#include "backends/probe/governor.h"

#include "base/clock.h"

enum {
  // The rest of the allowance is for caches, the agent's own work, and error in a hit's cost.
  SPENT_PERCENT = 60,
  STEADY_PERCENT = 75, // of the income, for groups that are never taken out
  WINDOW_MS = 10,
  ADVANCE_MS = 2000, // whose income is the first balance
};

static const int64_t burst_ns = LIMIT_PROBE_BURST_MS * NS_PER_MS;

// The first balance keeps a short capture's counts exact. It is no more than the capture will earn.
void probe_governor_init(struct probe_governor *governor, uint32_t slowdown_ppm,
                         uint64_t duration_ns, uint64_t now_ns) {
  *governor = (struct probe_governor){slowdown_ppm ? MIN(slowdown_ppm, (uint32_t)PROBE_NO_LIMIT_PPM)
                                                   : LIMIT_PROBE_SLOWDOWN_PPM,
                                      .updated_ns = now_ns, .window_ns = WINDOW_MS * NS_PER_MS};
  uint64_t ahead_ns = MIN(duration_ns ?: UINT64_MAX, (uint64_t)ADVANCE_MS * NS_PER_MS);
  governor->owed_ns = MIN(probe_governor_income_ns(governor, ahead_ns), (uint64_t)burst_ns);
  governor->balance_ns = (int64_t)governor->owed_ns;
}

uint64_t probe_governor_income_ns(const struct probe_governor *governor, uint64_t elapsed_ns) {
  return elapsed_ns / NS_PER_US * governor->slowdown_ppm / 1000 * SPENT_PERCENT / 100;
}

void probe_governor_charge(struct probe_governor *governor, uint64_t cost_ns, uint64_t now_ns) {
  if (governor->slowdown_ppm == PROBE_NO_LIMIT_PPM)
    return;
  uint64_t income_ns = probe_governor_income_ns(governor, now_ns - governor->updated_ns);
  uint64_t repaid_ns = MIN(income_ns / 2, governor->owed_ns);
  governor->updated_ns = now_ns;
  governor->owed_ns -= repaid_ns;
  governor->balance_ns += (int64_t)(income_ns - repaid_ns) - (int64_t)cost_ns;
  governor->balance_ns = MIN(governor->balance_ns, burst_ns);
}

uint32_t probe_governor_choose(const struct probe_governor *governor, const uint64_t *recent_ns,
                               size_t count) {
  uint64_t total_ns = 0;
  uint32_t chosen = 0;
  for (size_t i = 0; governor->balance_ns < 0 && i < count; i++)
    total_ns += recent_ns[i];
  while (total_ns > probe_governor_income_ns(governor, NS_PER_S) * STEADY_PERCENT / 100) {
    size_t dearest = count;
    for (size_t i = 0; i < count; i++)
      if (!(chosen >> i & 1) && (dearest == count || recent_ns[i] > recent_ns[dearest]))
        dearest = i;
    chosen |= 1U << dearest;
    total_ns -= recent_ns[dearest];
  }
  return chosen;
}

bool probe_governor_may_resume(const struct probe_governor *governor) {
  return governor->balance_ns >= (int64_t)governor->window_ns;
}
