// What a waker was doing while its waiter waited: its samples of that time.
#pragma once

#include "profile/wait_groups.h"

// Zeroed can be freed.
struct meanwhile {
  const struct wait_groups *groups;
  struct timed_row *rows; // by task, and then by time
  size_t row_count;
  uint64_t steps;

  struct meanwhile_part {
    uint32_t row; // of the profile's samples
    uint64_t count, time_ns;
  } * parts;
  size_t count, capacity;
  bool failed; // out of memory
};

void meanwhile_init(struct meanwhile *meanwhile, const struct wait_groups *groups);
void meanwhile_free(struct meanwhile *meanwhile);

// Adds to `parts`. There are none without a waker's thread, or if the samples' times are too coarse
// for this wait.
void meanwhile_add(struct meanwhile *meanwhile, const struct profile_wait *wait);

struct meanwhile_summary {
  uint32_t stack;    // the deepest that most of the time was spent under; or PROFILE_NONE
  const char *state; // the commonest
  double share;
  uint64_t count; // of samples, in all
};

struct meanwhile_summary meanwhile_summarize(struct meanwhile *meanwhile);
