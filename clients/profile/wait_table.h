// Long waits, one by one. They only annotate a profile, whose samples count their time too. Stacks
// and threads are just numbers here. Zeroed is empty.
#pragma once

#include "base/table.h"
#include "proto/profile.pb.h"

enum {
  WAIT_BEGAN_EARLIER = 1, // than the capture
  WAIT_IS_UNFINISHED = 2,
  WAIT_WAS_THROTTLED = 4, // during `runnable_ns`
  WAIT_ALL_FLAGS = 7,
};

struct profile_wait {
  uint64_t start_unix_ns;            // in an aggregate: since its start, wrapping if before that
  uint64_t duration_ns, runnable_ns; // in `state`, and after that until it ran
  uint64_t key;                      // if not 0, it replaces an unfinished wait with the same
  uint32_t thread, stack;
  uint32_t waker_thread, waker_stack; // these, and `stack`, may be PROFILE_NONE
  uint8_t state, cause, flags;        // a sonde_ThreadState, a sonde_WaitCause, and WAIT_...
};

struct wait_table {
  struct profile_wait *rows;
  size_t count, capacity;
  uint64_t dropped;        // to bound memory
  struct table unfinished; // by key, an index plus one
};

void wait_table_clear(struct wait_table *table);
// Thins a table that is full. Returns 0 or -ENOMEM.
int wait_table_add(struct wait_table *table, const struct profile_wait *wait);
// Leaves `most`. The stacks with the most waits lose their shortest, so that a pool's idle waits,
// however long, cannot crowd out a rare one. Returns 0 or -ENOMEM.
int wait_table_thin(struct wait_table *table, size_t most);

// Sets these from numbers that a later version may have more of.
void profile_wait_set_codes(struct profile_wait *wait, uint64_t state, uint64_t cause,
                            uint64_t flags);
// When it left its state. Stops at UINT64_MAX.
uint64_t profile_wait_end(const struct profile_wait *wait);
// Whether any of it, or of the runnable time after it, lies from `from_ns` up to `to_ns`.
bool profile_wait_overlaps(const struct profile_wait *wait, uint64_t from_ns, uint64_t to_ns);

// Such as "sleeping", and such as "timer".
const char *thread_state_name(sonde_ThreadState state);
const char *wait_cause_name(sonde_WaitCause cause);
