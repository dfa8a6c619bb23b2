// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The histogram of LatencyCounts: 32 buckets for each doubling. Needs no C library.
#pragma once

#include <stdint.h>

// Limit: functions that are timed at once. Past it: refused.
#define LIMIT_LATENCY_FUNCTIONS 1024U

enum {
  LATENCY_OCTAVE_BUCKETS = 32,
  LATENCY_BUCKETS = 38 * LATENCY_OCTAVE_BUCKETS, // to 73 minutes; the last has all that is longer
};

// Has no branch for a verifier to follow, but the last.
static inline uint64_t latency_bucket(uint64_t ns) {
  uint64_t octave = 0;
  for (uint64_t step = 32; step; step /= 2) {
    uint64_t shift = -((ns >> step) / LATENCY_OCTAVE_BUCKETS) >> 63;
#ifdef __bpf__
    __asm__ volatile("" : "+r"(shift));
#endif
    ns >>= shift * step;
    octave += shift * step;
  }
  uint64_t bucket = octave * LATENCY_OCTAVE_BUCKETS + ns;
  return bucket < LATENCY_BUCKETS ? bucket : LATENCY_BUCKETS - 1;
}

static inline uint64_t latency_bucket_start(uint64_t bucket) {
  uint64_t octave = bucket / LATENCY_OCTAVE_BUCKETS;
  return octave ? (LATENCY_OCTAVE_BUCKETS + bucket % LATENCY_OCTAVE_BUCKETS) << (octave - 1)
                : bucket;
}
