// Decodes x86-64 instructions just far enough to follow control flow and the stack.
#pragma once

#include "unwind/code.h"

enum {
  X86_REGISTER_COUNT = 16,
  X86_NO_REGISTER = 0xff,
};

enum operation {
  OPERATION_INVALID,
  OPERATION_OTHER, // changes the registers in `written` in some other way
  OPERATION_NOP,
  OPERATION_PUSH,  // `source`, which may be none
  OPERATION_POP,   // `destination`, which may be none
  OPERATION_MOVE,  // destination = source + offset
  OPERATION_LOAD,  // destination = memory[source + offset]
  OPERATION_STORE, // memory[destination + offset] = source
  OPERATION_LEAVE,
  OPERATION_CALL,
  OPERATION_CALL_INDIRECT,
  OPERATION_BRANCH,
  // Control does not fall through any of the rest.
  OPERATION_JUMP,
  OPERATION_JUMP_INDIRECT,
  OPERATION_JUMP_IMPORTED, // through a pointer at a fixed address, as in a PLT
  OPERATION_RETURN,
  OPERATION_TRAP,
};

// Registers have their DWARF numbers.
struct instruction {
  enum operation operation;
  uint8_t length;
  uint8_t destination, source;
  uint16_t written;
  int32_t offset; // for a direct call or jump, from the next instruction
};

struct instruction x86_decode(struct cursor bytes);

static inline bool instruction_is_call(struct instruction instruction) {
  return instruction.operation == OPERATION_CALL ||
         instruction.operation == OPERATION_CALL_INDIRECT;
}

static inline bool instruction_ends_path(struct instruction instruction) {
  return instruction.operation == OPERATION_INVALID || instruction.operation >= OPERATION_JUMP;
}

// Follows the code from `pc` to a return, or from its function's start to `pc`.
bool x86_follow_flow(struct code *code, uint64_t pc, bool is_return, struct row *row);
