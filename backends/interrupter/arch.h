// What the interrupter needs to know about the CPU. One file per architecture implements it.
#pragma once

#include <stdbool.h>
#include <sys/user.h>

// The system call that the thread is returning from with EINTR, or -1.
long arch_interrupted_call(const struct user_regs_struct *registers);
// Makes the kernel repeat that call, unless a signal's handler is to run.
void arch_repeat_call(struct user_regs_struct *registers);
