// Repeats a system call that failed with EINTR only because a tracer stopped its thread.
//
// On AArch64 the kernel decides on a restart before the stop, and by then has forgotten that the
// thread is in a call at all. The result has also replaced the first argument. So the tracer has to
// recognize the call, find the argument, and move the pc back itself.
#pragma once

#include "base/macros.h"
#include <sys/user.h>

// The call that a stopped thread seems to be returning from with EINTR, or -1.
long restart_failed_call(const struct user_regs_struct *registers);

// Changes the registers to those from before that call, for the caller to write. False if the
// EINTR may be a signal handler's doing, which the program has to see.
bool restart_rewind(uint32_t tid, struct user_regs_struct *registers);

// Takes that back if a handler is about to run, for `signal` or for one that is pending.
bool restart_yield_to_handler(uint32_t tid, int signal, struct user_regs_struct *registers);
