// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the programs need to know about x86-64.
#pragma once

#include "kernel.h"

enum {
  // Words of the saved registers.
  REGISTER_PHP_OPCODE = 0, // r15
  REGISTER_GOROUTINE = 1,  // r14
  REGISTER_FP = 4,
  REGISTER_THIRD_ARGUMENT = 12,
  REGISTER_SECOND_ARGUMENT = 13,
  REGISTER_FIRST_ARGUMENT = 14,
  REGISTER_FIRST_PARAMETER = 14, // of a function, and not of a system call
  REGISTER_CALL_NUMBER = 15,
  REGISTER_PC = 16,
  REGISTER_CS = 17,
  REGISTER_SP = 19,

  CALL_MPROTECT = 10,
  CALL_PKEY_MPROTECT = 329,
  SIGNAL_FRAME_STACK_TO_SP = 144, // from uc_stack to the saved stack pointer
  GOROUTINE_IN_TLS = -8,
};

INLINE uint64_t thread_pointer(const struct task_struct *task) {
  return task->thread.fsbase;
}

INLINE bool is_32_bit(const uint64_t *registers) {
  return (registers[REGISTER_CS] & 0xffff) == 0x23;
}
