// Becomes the tracer of a thread, without waiting for long.
//
// PTRACE_SEIZE waits for an exec to finish, and an exec waits for the tracer to reap the threads
// that it has killed: a deadlock. SIGALRM and the real-time interval timer are taken to break it.
#pragma once

#include <stdint.h>

// `options` are PTRACE_O_ flags, and the timeout is under a second. Returns 0 or a negative errno.
// After -EAGAIN the thread may be ours even so, as the alarm can come just after the attach.
int seize_in_time(uint32_t tid, uintptr_t options, uint32_t timeout_us);
