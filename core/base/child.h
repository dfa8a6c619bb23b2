// A child that runs a program. Between it and its parent lies the gate: a socket that can hold it
// just before its exec, closes with the exec, and otherwise carries the reason for the failure.
#pragma once

#include "base/macros.h"

// As fork. Each side gets its own end of the gate.
pid_t child_fork(int *gate_fd);

// In the child.
void child_unblock_signals(void);
void child_follow_parent(pid_t parent, int death_signal);
void child_await_release(int gate_fd);
// A NULL environment is the child's own.
_Noreturn void child_exec(int gate_fd, char *const *arguments, char *const *environment);
_Noreturn void child_fail(int gate_fd, int result);

// In the parent.
void child_release(int gate_fd);
// Returns 0 or a negative errno.
int child_await_exec(int gate_fd);
