// A profile's samples with their times left out: one row for each thread, stack and state, in the
// order in which a profile without slots would hold them.
#pragma once

#include "profile/profile.h"

struct sample_totals {
  struct profile_sample *rows; // all in slot 0
  uint32_t count;
  uint32_t *row_of; // by the index of a sample in the profile
};

// Returns 0 or -ENOMEM. Free it either way.
int sample_totals_build(struct sample_totals *totals, const struct profile *profile);
void sample_totals_free(struct sample_totals *totals);

#define AUTO_SAMPLE_TOTALS CLEANUP(sample_totals_free)
