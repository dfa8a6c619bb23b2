// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the programs need to know about AArch64.
#pragma once

#include "kernel.h"

enum {
  // Words of the saved registers. The last two lie past those that ptrace gives.
  REGISTER_FIRST_PARAMETER = 0, // of a function, and not of a system call
  REGISTER_SECOND_ARGUMENT = 1,
  REGISTER_THIRD_ARGUMENT = 2,
  REGISTER_PHP_OPCODE = 28,
  REGISTER_GOROUTINE = 28,
  REGISTER_FP = 29,
  REGISTER_SP = 31,
  REGISTER_PC = 32,
  REGISTER_STATE = 33,
  REGISTER_FIRST_ARGUMENT = 34,
  REGISTER_CALL_NUMBER = 35,

  CALL_MPROTECT = 226,
  CALL_PKEY_MPROTECT = 288,
  SIGNAL_FRAME_STACK_TO_SP = 416, // from uc_stack to the saved stack pointer
  GOROUTINE_IN_TLS = 16,
};

INLINE uint64_t thread_pointer(const struct task_struct *task) {
  return task->thread.uw.tp_value;
}

INLINE bool is_32_bit(const uint64_t *registers) {
  return registers[REGISTER_STATE] & 0x10;
}
