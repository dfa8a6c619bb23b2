// A profile's waits, grouped by where they were, and ranked so that problems come before idleness.
#pragma once

#include "profile/wait_kind.h"

struct time_range {
  uint64_t from_ns, to_ns;
};

// In time since the profile's start, without any part before that.
struct time_range profile_wait_range(const struct profile_info *info,
                                     const struct profile_wait *wait);

enum wait_class {
  WAIT_IS_PROBLEM,
  WAIT_IS_ROUTINE, // not idle, but a sleep that was asked for, or what its threads nearly always do
  WAIT_IS_IDLE,
};

// The waits at one place in the program; or those for a CPU, wherever they were.
struct wait_group {
  enum wait_kind kind;
  enum wait_class class;
  uint32_t first, count; // in `members`
  uint32_t thread_count;
  uint64_t total_ns, longest_ns;
};

struct wait_note {
  uint32_t group; // PROFILE_NONE if it was not chosen, or is a part of a longer wait
  // The wait whose waker is to blame: this one, or where a lock was handed on from waiter to
  // waiter, the first of them.
  uint32_t origin;
  // Until it was woken, even if it then waited longer for a CPU, and is grouped for that.
  enum wait_kind kind;
  bool was_idle;
};

// Zeroed is empty.
struct wait_groups {
  const struct profile *profile;
  const struct profile_wait *waits;
  struct wait_group *all; // by class, then by their longest
  uint32_t count;
  uint32_t *members;       // waits, by group and then longest first
  struct wait_note *notes; // by wait
  uint32_t *tasks;         // by thread: the first thread with its tid, as a thread can be renamed
  uint64_t *sites;         // by stack
  struct table idle_sites;
  struct stack_judge *judge;
};

// `chosen` has a flag for each wait, or is NULL for all. The others are still evidence of how their
// threads behave. Returns 0 or -ENOMEM. Free it either way.
int wait_groups_build(struct wait_groups *groups, const struct profile *profile,
                      const bool *chosen);
void wait_groups_free(struct wait_groups *groups);

// The part of a wait that its group is about.
uint64_t wait_groups_length(const struct wait_groups *groups, uint32_t index);
// Whether a sample is asleep at a place where waits are idle.
bool wait_groups_sample_is_idle(const struct wait_groups *groups,
                                const struct profile_sample *sample);
