// Two profiles' weights on one scale, and whether a difference is more than sampling noise.
#pragma once

#include "profile/call_frames.h"

struct comparison {
  const char *unit; // of an amount: "nanoseconds", "bytes" or "count"; "percent" for shares
  const char *name; // of what it measures, such as "CPU time"
  bool is_by_share;
  struct comparison_side {
    double scale;   // an amount for each unit of weight
    double weight;  // of the whole profile
    double samples; // that it is worth as evidence; 0 if its weights are not sampled, or unknown
    double threads;
  } sides[SIDE_COUNT];
};

// By amounts, unless the new profile's info asks for shares.
struct comparison comparison_make(const struct profile *profile, const struct profile *old);

double comparison_amount(const struct comparison *comparison, enum side side, uint64_t weight);
// The new amount minus the old.
double comparison_change(const struct comparison *comparison, const uint64_t weights[SIDE_COUNT]);
// Whether chance is too small a reason for the change.
bool comparison_is_real(const struct comparison *comparison, const uint64_t weights[SIDE_COUNT]);
