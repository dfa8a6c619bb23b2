// The counts of lost or truncated samples, by reason.
#pragma once

#include "proto/profile.pb.h"

static inline uint64_t tallies_sum(const sonde_Tally *tallies, size_t count) {
  uint64_t sum = 0;
  for (size_t i = 0; i < count; i++)
    sum += tallies[i].count;
  return sum;
}
