// Copies of raw samples whose walk needs a helper's answer. Later samples pass them.
#pragma once

#include "base/list.h"
#include "helper/call.h"
#include "profile/sample.h"
#include "profile/tracker.h"

// Limit: a capture's samples that wait for a helper. Past it: they are sent marked `timed_out`.
#define LIMIT_PARKED_BYTES (4 * MIB)
// Limit: how long a stack of over 64 KiB waits in its ring once those samples fill theirs. Past it:
// the same.
#define LIMIT_PARKED_FULL_MS 250U

struct parked_sample {
  struct list link;
  uint64_t parked_ns;
  size_t size;
  struct thread *thread; // a snapshot, with the mappings of the sample's own moment
  struct raw_sample raw;
  uint64_t bytes[]; // what `raw` points to
};

struct parked_samples {
  struct list all; // oldest first
  size_t bytes;
  struct helper_waiter waiter; // started once all have been tried since the last answer
};

void parked_init(struct parked_samples *parked);
void parked_free(struct parked_samples *parked);

// Returns 0, -ENOBUFS past the limit, or -ENOMEM.
int parked_add(struct parked_samples *parked, const struct raw_sample *raw,
               const struct thread *thread);
void parked_remove(struct parked_samples *parked, struct parked_sample *sample);
// Whether the first sample was added less than LIMIT_PARKED_FULL_MS ago.
bool parked_are_recent(const struct parked_samples *parked);
// The time of the first sample, or UINT64_MAX if there is none.
uint64_t parked_oldest_ns(const struct parked_samples *parked);
