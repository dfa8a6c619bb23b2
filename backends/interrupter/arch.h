// What the interrupter needs to know about the CPU. One file per architecture implements it.
#pragma once

#include "base/macros.h"
#include <sys/user.h>

// The system call that the thread is returning from with EINTR, or -1.
long arch_interrupted_call(const struct user_regs_struct *registers);
// Changes the registers so that the call is repeated, unless a handler is to run, for `signal` or
// another. Returns whether they are to be written.
bool arch_repeat_call(uint32_t tid, int signal, struct user_regs_struct *registers);
