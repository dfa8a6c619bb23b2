// DWARF expressions, as far as call-frame rules may use them.
#pragma once

#include "base/cursor.h"
#include "unwind/row.h"

enum {
  DW_OP_DEREF = 0x06,
  DW_OP_BREG0 = 0x70,
};

// All that an expression can see.
struct expression_frame {
  const struct unwind_registers *registers;
  const struct stack_copy *stack;
  uint64_t bias;
};

// A register plus an offset.
static inline enum step expression_register(const struct expression_frame *frame, uint64_t number,
                                            int64_t offset, uint64_t *value) {
  if (number >= ARCH_REGISTER_COUNT || !(frame->registers->known & register_bit((unsigned)number)))
    return STEP_UNKNOWN_REGISTER;
  *value = frame->registers->value[number] + (uint64_t)offset;
  return STEP_DONE;
}

// `first`, unless NULL, is on the stack at the start.
enum step expression_run(struct cursor code, const struct expression_frame *frame,
                         const uint64_t *first, uint64_t *result);
