// Keeps the time that probes take from their target within a share of the elapsed time. It is a
// token bucket: what a burst or a slow detach takes too much is paid back before probing goes on.
#pragma once

#include "base/macros.h"

// Limit: the slowdown that probes may cause by default, in millionths. Past it: the busiest are
// taken out for a while.
#define LIMIT_PROBE_SLOWDOWN_PPM 50000U
// Limit: the time that a burst of hits may take before probes are taken out. Past it: the same.
#define LIMIT_PROBE_BURST_MS 60U

enum {
  PROBE_NO_LIMIT_PPM = 1000000
};

struct probe_governor {
  uint32_t slowdown_ppm;
  int64_t balance_ns; // what probes may still take
  uint64_t owed_ns;   // of the first balance, which is an advance
  uint64_t updated_ns;
  uint64_t window_ns; // the balance with which a group is put back
};

// A slowdown of 0 asks for the default, and a duration of 0 is unknown.
void probe_governor_init(struct probe_governor *governor, uint32_t slowdown_ppm,
                         uint64_t duration_ns, uint64_t now_ns);
void probe_governor_charge(struct probe_governor *governor, uint64_t cost_ns, uint64_t now_ns);
// What the balance gains in this time.
uint64_t probe_governor_income_ns(const struct probe_governor *governor, uint64_t elapsed_ns);

// Given about a second's cost of each of at most 32 groups, the bits of those that must be taken
// out: none while there is a balance, and then the dearest, until the others can be afforded.
uint32_t probe_governor_choose(const struct probe_governor *governor, const uint64_t *recent_ns,
                               size_t count);
// Whether there is enough to put one back for a while.
bool probe_governor_may_resume(const struct probe_governor *governor);
