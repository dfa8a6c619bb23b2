// Steps that take powers from the calling process for good, and from whatever it executes. They are
// meant for spawn_options.prepare, in the order given here. Each returns 0 or a negative errno, and
// a process in which one has failed must not go on.
#pragma once

#include "base/macros.h"
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/types.h>

#define CONFINE_CAPABILITY(number) (UINT64_C(1) << (number))

enum {
  CONFINE_NOBODY = 65534, // the user and group that own nothing
  CONFINE_MAX_CALLS = 128,
};

struct capability_sets {
  uint64_t effective, permitted, inheritable;
};

// Those of the calling process.
int capability_sets_read(struct capability_sets *sets);
int capability_sets_write(struct capability_sets sets);

// Lowers both the soft and the hard limit to at most `most`. Never raises either.
int confine_limit(int resource, rlim_t most);

// An exec grants nothing from now on: not by set-user-ID bits, file capabilities or being root.
int confine_no_new_privileges(void);

// Keeps only those of the process's capabilities that are in `keep`, also across an exec. Implies
// confine_no_new_privileges.
int confine_capabilities(uint64_t keep);

// Like confine_capabilities, and also takes this user and group, with no other groups.
int confine_user(uid_t user, gid_t group, uint64_t keep);

struct confine_calls {
  const int *numbers; // SYS_...
  size_t count;       // at most CONFINE_MAX_CALLS
};

#define CONFINE_CALLS(array)                                                                       \
  { (array), ARRAY_SIZE(array) }

// Making, connecting and accepting sockets. Those already open keep working. A ring can do all of
// this without these calls, so refuse confine_io_uring_calls too.
extern const struct confine_calls confine_network_calls;
extern const struct confine_calls confine_io_uring_calls;

// These calls fail with EPERM from now on, and every call through a foreign ABI (x32, i386, 32-bit
// Arm) with ENOSYS. Lists add up. Implies confine_no_new_privileges.
int confine_refuse(const struct confine_calls *calls);
