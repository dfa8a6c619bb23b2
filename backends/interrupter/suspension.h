// Stops a thread for a moment, without waiting for it.
//
// The agent is a thread's tracer only from the request to the stop, so between samples the
// target's signals, forks and execs never pass through it. A request cannot be withdrawn: one that
// timed out lives on here, after its capture if need be, until the thread stops and is resumed.
#pragma once

#include "base/macros.h"

// `result` is 0 while the thread is stopped, and it is resumed when the handler returns.
// Otherwise it is -ETIMEDOUT, or -ESRCH if the thread has exited.
typedef void suspension_handler(void *context, int result);

// After a result of 0, the handler runs exactly once, and never from here. -EEXIST if the thread
// has another tracer, -EALREADY if it has yet to answer an earlier request, and -EBUSY in an exec.
int suspension_request(uint32_t pid, uint32_t tid, suspension_handler *handler, void *context);

// At the agent's exit, which releases whatever is left.
void suspensions_free(void);
