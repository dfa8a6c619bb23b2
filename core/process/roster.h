// The threads of a target, listed from /proc a few at a time, for captures that the kernel does
// not tell of each one. A listing can be repeated, and then shows the target as it has become.
#pragma once

#include "process/target.h"

struct roster;

// Borrows the target, whose search must be over. NULL when out of memory.
struct roster *roster_new(const struct target *target);
void roster_free(struct roster *roster);

enum roster_step {
  ROSTER_THREAD,
  ROSTER_WORKING, // nothing yet; the caller may give way before it asks again
  ROSTER_END,     // the next call begins a new listing
};

// `*pid` is 0 where the target gives only threads: a cgroup, or a list of tids.
enum roster_step roster_next(struct roster *roster, uint32_t *pid, uint32_t *tid);
