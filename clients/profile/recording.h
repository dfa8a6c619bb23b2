// A profile stream as it comes in: the decoder, and the aggregates that its samples go to. Zeroed
// is empty.
#pragma once

#include "profile/aggregate.h"

struct recording {
  // The caller may set these, and the choice of slots in `samples`.
  uint64_t from_ns, to_ns; // samples at other times are left out, unless `to_ns` is 0
  struct aggregate *copy;  // gets every sample too

  struct profile_decoder decoder;
  struct aggregate samples;              // with times from `from_ns`
  uint64_t sample_count, weighted_count; // that came, and that those stand for
  uint64_t weight;                       // of them all
};

void recording_free(struct recording *recording);

// Takes the stream's next bytes. Returns 0, -EPROTO or -ENOMEM; what came before a failure stays.
int recording_feed(struct recording *recording, const uint8_t *bytes, size_t size);
