// Single A64 instructions, for code that is recognized by its pattern.
#pragma once

#include "unwind/flow.h"

#define A64_NOP 0xd503201fU
#define A64_SYSTEM_CALL 0xd4000001U // svc #0

// Zero, which is no instruction, outside the file.
static inline uint32_t a64_word(struct code *code, uint64_t address) {
  struct cursor bytes = code_at(code, address);
  return cursor_u32(&bytes);
}
