// One look at a thread that is off its CPU, through /proc and without stopping it. This can wait on
// the thread's process, so it belongs in a helper.
#pragma once

#include "profile/sample.h"

enum blocked_kind {
  BLOCKED_WAITING,
  BLOCKED_NOT, // it is running, or waits only for a CPU
  BLOCKED_GONE,
  BLOCKED_KERNEL_THREAD,
};

// True only for as long as the thread does not run.
struct blocked_thread {
  enum blocked_kind kind;
  // The rest is of one that is waiting.
  sonde_ThreadState state;
  int result;                        // 0, or why there are no registers
  struct unwind_registers registers; // pc, sp, and the arguments of a system call
};

void blocked_thread_read(uint32_t pid, uint32_t tid, struct blocked_thread *thread);

// How to mark the stack of a thread whose registers or memory could not be read.
enum truncation blocked_truncation(int result);
