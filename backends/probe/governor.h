// Keeps the time that probes take from their target within a share of the elapsed time. It is a
// token bucket: what a burst or a slow detach takes too much is paid back before probing goes on.
#pragma once

#include "base/macros.h"

// Limit: the slowdown that probes may cause by default, in millionths. Past it: the busiest are
// taken out for a while.
#define LIMIT_PROBE_SLOWDOWN_PPM 50000U
// Limit: what probes may take from a target however briefly it runs. Past it: the same.
#define LIMIT_PROBE_FLOOR_MS 8U
// Limit: unspent time that is saved for a burst of hits. Past it: no more is saved.
#define LIMIT_PROBE_BURST_MS 60U

enum {
  PROBE_NO_LIMIT_PPM = 1000000
};

struct probe_governor {
  uint32_t slowdown_ppm;
  int64_t balance_ns; // what probes may still take
  uint64_t owed_ns;   // the first balance, which is paid back before a group is put back
  uint64_t elapsed_ns;
  uint64_t window_ns; // the balance with which a group is put back
};

// A slowdown of 0 asks for the default.
void probe_governor_init(struct probe_governor *governor, uint32_t slowdown_ppm);
// Raises the first balance for a target that has already run for `age_ns`. The capture's duration
// is 0 if unknown, and is no promise: the target may exit sooner.
void probe_governor_advance(struct probe_governor *governor, uint64_t age_ns, uint64_t duration_ns);
void probe_governor_charge(struct probe_governor *governor, uint64_t cost_ns, uint64_t elapsed_ns);
// What the balance gains in this time.
uint64_t probe_governor_income_ns(const struct probe_governor *governor, uint64_t elapsed_ns);

// Given about a second's cost of each of at most 32 groups, the bits of those that must be taken
// out: none while there is a balance, and then the dearest, until the others can be afforded.
uint32_t probe_governor_choose(const struct probe_governor *governor, const uint64_t *recent_ns,
                               size_t count);
// What a group that must go may still cost while it waits for calls to return.
uint64_t probe_governor_closing_ns(const struct probe_governor *governor);
// Whether there is enough to put one back for a while.
bool probe_governor_may_resume(const struct probe_governor *governor);
void probe_governor_resume(struct probe_governor *governor);
