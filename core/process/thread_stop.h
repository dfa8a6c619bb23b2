// Stops a thread for a moment, without waiting for it, and restarts its call. For a tracer, never
// for the agent: see helper/tracer_link.h.
//
// A thread has a tracer only from the request until its call is as it was, so otherwise the
// target's signals, forks and execs pass through none. A request cannot be withdrawn: one that
// timed out lives on here until the thread stops and is resumed.
#pragma once

#include "process/restart.h"

// `result` is 0 while the thread's stack stands still, and `registers` are then given. Otherwise it
// is -ETIMEDOUT, or -ESRCH if the thread has exited.
typedef void thread_stop_handler(void *context, int result,
                                 const struct user_regs_struct *registers);

struct thread_stop {
  uint32_t pid, tid;
  bool was_running; // so it cannot have been in a wait for long
  uint32_t timeout_ms;
  thread_stop_handler *handler; // may be NULL
  void *context;
};

// After a result of 0, the handler runs exactly once, perhaps from here. -EEXIST if the thread has
// another tracer, -EALREADY if it has yet to answer an earlier request, and -EBUSY in an exec.
int thread_stop_request(const struct thread_stop *stop);

// Detaches from a stopped thread that needs no more following. If its wait would then end late, it
// is stopped once more, at its deadline. Returns 0 or a negative errno.
int thread_stop_detach(const struct restart *restart, int signal);

// Whether any thread is attached, or has a deadline to come.
bool thread_stops_are_busy(void);
// As restarts_give_up, and lets go of the threads that are being followed.
void thread_stops_give_up(void);
