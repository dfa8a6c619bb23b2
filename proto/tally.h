// The counts of lost or truncated samples, by reason.
#pragma once

#include "base/text.h"
#include "proto/profile.pb.h"

static inline uint64_t tallies_sum(const sonde_Tally *tallies, size_t count) {
  uint64_t sum = 0;
  for (size_t i = 0; i < count; i++)
    sum += tallies[i].count;
  return sum;
}

// In a list of sonde_ProfileTotals. When it is full, the last reason takes the rest.
static inline void tally_add(sonde_Tally *tallies, pb_size_t *used, const char *reason,
                             uint64_t count) {
  if (!count)
    return;
  pb_size_t index = 0;
  while (index < *used && strcmp(tallies[index].reason, reason) != 0)
    index++;
  index = MIN(index, pb_arraysize(sonde_ProfileTotals, lost) - 1);
  if (index == *used) {
    TEXT_COPY(tallies[index].reason, reason);
    ++*used;
  }
  tallies[index].count += count;
}
