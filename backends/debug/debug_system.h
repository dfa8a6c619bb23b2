// The system calls with which the debugger acts on a target. Failures are negative errno values.
#pragma once

#include "base/macros.h"
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/types.h>

int debug_ptrace(int request, uint32_t tid, uintptr_t address, uintptr_t data);

// Seizes a thread and tells it to stop. A thread that is already ours counts as a success.
// -EAGAIN: an exec is in the way.
int debug_seize(uint32_t tid);

// With `tid` 0, to the process.
int debug_kill(uint32_t pid, uint32_t tid, uint32_t signal);

// The state letter from /proc; 'X' for a thread that is gone, and '?' if it cannot be read.
char debug_thread_state(uint32_t tid);
// Where a thread that sleeps in the kernel left user code.
bool debug_blocked_at(uint32_t tid, uint64_t *sp, uint64_t *pc);
ssize_t debug_read_auxiliary_vector(uint32_t tid, void *out, size_t size);

// The descriptor stays with the address space, not with the pid: an exec cuts it off.
int debug_memory_open(uint32_t tid);
// These return how many bytes they moved before the first that they could not.
size_t debug_memory_read(int fd, uint64_t address, void *out, size_t size);
size_t debug_memory_write(int fd, uint64_t address, const void *data, size_t size);
