// The calls that were slow enough to be samples, from a profile that has their exact times.
#pragma once

#include "profile/profile.h"

struct slow_call {
  uint64_t start_unix_ns, duration_ns;
  uint32_t thread, stack;
};

// Those with one stack, by its functions' names.
struct slow_site {
  uint64_t key, count, total_ns, max_ns;
  uint32_t stack;
};

// Zeroed is empty.
struct slow_calls {
  struct slow_call *calls; // longest first
  struct slow_site *sites; // most time first
  size_t call_count, site_count;
};

// Returns 0 or -ENOMEM.
int slow_calls_gather(struct slow_calls *slow, const struct profile *profile);
void slow_calls_free(struct slow_calls *slow);
// Has every output weigh a stack by the time of its calls.
void slow_calls_weigh(struct profile *profile, const char *quality);
