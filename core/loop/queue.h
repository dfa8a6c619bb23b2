// How the reactor's operations reach the kernel and come back: through io_uring, or through epoll
// where the kernel refuses that. Nothing outside this folder can tell the two apart.
#pragma once

#include "loop/loop.h"

struct loop_result {
  struct loop_operation *operation;
  int value;        // the system call's, or a negative errno; a poll's events for a read or write
  bool more_follow; // the kernel still holds the operation
};

struct loop_queue {
  const char *name;
  int (*open)(void);
  void (*close)(void);
  void (*submit)(struct loop_operation *operation);
  // The operation still gets its last result, which may be a success.
  void (*cancel)(struct loop_operation *operation);
  // Returns when there is a result, or at this CLOCK_MONOTONIC time; UINT64_MAX is never.
  void (*wait)(uint64_t due_ns);
  bool (*next)(struct loop_result *result);
};

extern const struct loop_queue loop_uring, loop_epoll;
