// From a finished capture's observations to rows of allocations and frees, and how far they can be
// trusted.
#pragma once

#include "formats/json_builder.h"
#include "heap/observations.h"

struct heap_estimate {
  double held_bytes, allocated_bytes;
  // By the windows' timing alone, with two standard errors of sampling. Growth that is not
  // explained may be held too.
  double least_held_bytes, most_held_bytes;
  double least_allocated_bytes, most_allocated_bytes;
  double fitted_bytes;    // of those held, where the growth set the weights
  double touched_bytes;   // and those that are known only by who first touched their pages
  double growth_bytes;    // of anonymous memory
  double explained_bytes; // of that
  uint64_t held_samples, gaps;
  double probed_share; // of the time, for whichever calls were probed less
};

// Adds the rows of profile/heap_profile.h to the recording's aggregate. If the capture ended with
// its target, each process counts as it was at its exit; otherwise one that has exited holds
// nothing. Returns 0 or -ENOMEM.
int heap_estimate_build(struct heap_estimate *estimate, const struct heap_observations *seen,
                        struct aggregate *samples, uint64_t end_ns, bool has_target_exited);

// For the quality line.
void heap_estimate_describe(const struct heap_estimate *estimate, struct buffer *out);
void heap_estimate_add_json(const struct heap_estimate *estimate, struct json_builder *json);
