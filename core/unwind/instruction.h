// Instructions, decoded just far enough to follow control flow and the stack.
#pragma once

#include "unwind/code.h"

enum {
  GENERAL_REGISTER_COUNT = ARCH_PC, // the stack pointer is one of them
  NO_REGISTER = 0xff,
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
  OPERATION_CONSTANT, // destination = offset
  OPERATION_ADD,      // destination = source + second
  OPERATION_SUBTRACT, // destination = source - second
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
  uint8_t destination, source, second;
  bool is_pair;         // a load or store that also moves `second`, in the next word
  bool has_rip_operand; // x86-64: memory at `offset` from the next instruction
  int16_t writeback;    // what a load or store then adds to the register that held the address
  uint32_t written;
  int32_t offset; // for a direct call or jump, from the next instruction
};

struct instruction arch_decode(struct cursor bytes);

static inline bool instruction_is_call(struct instruction instruction) {
  return instruction.operation == OPERATION_CALL ||
         instruction.operation == OPERATION_CALL_INDIRECT;
}

static inline bool instruction_ends_path(struct instruction instruction) {
  return instruction.operation == OPERATION_INVALID || instruction.operation >= OPERATION_JUMP;
}

static inline uint64_t operand_bit(uint8_t number) {
  return number == NO_REGISTER ? 0 : register_bit(number);
}

// The registers that it changes, unless it is a push, a pop, a leave or a call.
static inline uint64_t instruction_written(struct instruction instruction) {
  switch (instruction.operation) {
  case OPERATION_LOAD:
    return operand_bit(instruction.destination) |
           (instruction.is_pair ? operand_bit(instruction.second) : 0) |
           (instruction.writeback ? operand_bit(instruction.source) : 0);
  case OPERATION_STORE:
    return instruction.writeback ? operand_bit(instruction.destination) : 0;
  case OPERATION_MOVE:
  case OPERATION_CONSTANT:
  case OPERATION_ADD:
  case OPERATION_SUBTRACT:
    return operand_bit(instruction.destination);
  default:
    return instruction.written;
  }
}
