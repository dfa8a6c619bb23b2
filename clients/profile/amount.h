// A profile's weights in words, such as "12,345 samples" or "1.5 MiB".
#pragma once

#include "profile/profile.h"

struct amount {
  char text[96];
};

struct amount amount_of(const struct profile *profile, uint64_t weight);
// The whole profile: its total, and the time or the measure that this stands for.
struct amount amount_of_total(const struct profile *profile);
// A bare `value` of a pprof unit such as "nanoseconds", "bytes" or "count".
struct amount amount_in(const char *unit, double value);
