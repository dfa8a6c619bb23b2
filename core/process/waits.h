// The system calls that fail with EINTR at any stop, having done nothing (see signal(7)), and their
// timeouts, which the kernel does not carry over a repetition.
#pragma once

#include "process/system_call.h"

// Where a thread is blocked, as /proc shows it. The number is negative if that is in no call.
struct blocked_call {
  struct system_call call;
  uint64_t sp, pc;
};

// 0 or a negative errno: -EBUSY if the thread is running.
int blocked_call_read(uint32_t pid, uint32_t tid, struct blocked_call *blocked);

bool wait_is_broken_by_stops(long number);
// Those on a socket are restarted by the kernel unless they have a timeout. This is of the others.
bool wait_is_always_broken(long number);
// What it returns when its time is up.
int64_t wait_timeout_result(uint32_t pid, const struct system_call *call);
// 0 if it has none, or none that can be read.
uint64_t wait_timeout_ns(uint32_t pid, uint32_t tid, const struct system_call *call);

// The kernel does not say how much of a timeout is left, but it does say when a thread last ran, on
// a clock that is each CPU's own. Zeroed is unknown.
struct wait_start {
  uint64_t ran_ns, switches;
  uint32_t cpu;
};

// For a thread that is about to be stopped. Unknown unless it is blocked in such a wait.
struct wait_start wait_start_read(uint32_t tid);
// At that stop: when the wait began on CLOCK_MONOTONIC, or a little later. 0 if that is unknown.
uint64_t wait_start_time(uint32_t tid, struct wait_start start);
