// Proves which bytes of a function are instructions. Data decodes as well as code does, and a probe
// in it would change the program.
//
// An instruction is proven if control reaches it from the entry by branches, jumps and tables of a
// `switch`. What follows a call is only presumed, since the call may never return. So is what
// nothing leads to, such as an exception's landing pad. A presumed path is proven again where it
// takes down the function's frame, just as the unwind rules say.
#pragma once

#include "backends/probe/code_file.h"
#include "unwind/instruction.h"

// Limit: the size of a function that is probed. Past it: refused.
#define LIMIT_PROBE_FUNCTION_BYTES (4 * MIB)
// Limit: functions that one can reach by jumps. Past it: as for too many return instructions.
#define LIMIT_PROBE_FUNCTION_PARTS 64U

enum {
  REACH_STUBS = 16,
  REACH_CALLS = 64,
  // Of a byte.
  MARK_PROVEN = 1,   // an instruction starts here
  MARK_PRESUMED = 2, // the same, perhaps
  MARK_INSIDE = 4,   // a proven instruction
  MARK_TARGET = 8,
  MARK_LOOP = 16,     // the target of a jump backwards
  MARK_OPERAND = 32,  // an instruction reads it, or takes its address
  MARK_EPILOGUE = 64, // the frame has just been taken down
  MARK_COVERED = 128, // by any instruction
};

// One function's bytes.
struct code_part {
  struct function_bounds bounds;
  uint64_t offset;       // in the file
  bool has_hidden_paths; // by a jump that is not followed, or to a landing pad
  bool is_swept;         // those paths have been presumed
  uint8_t *bytes, *marks;
};

// All but `file` starts zeroed.
struct reach {
  struct code_file *file;
  struct code_part parts[LIMIT_PROBE_FUNCTION_PARTS]; // the first has the entry
  size_t part_count;
  bool has_unknown_exits;      // it can leave by a way that cannot be followed
  uint64_t stubs[REACH_STUBS]; // addresses of such jumps' first steps, as in a PLT
  uint64_t calls[REACH_CALLS]; // addresses of the first functions that it calls
  size_t stub_count, call_count;
};

// Walks the function at an address, and those that it jumps to. Returns NULL, or why not.
const char *reach_walk(struct reach *reach, uint64_t entry);
// The same for the one function that holds an address, from its start.
const char *reach_walk_holder(struct reach *reach, uint64_t address);
void reach_free(struct reach *reach);

static inline bool part_holds(const struct code_part *part, uint64_t address) {
  return address >= part->bounds.start && address < part->bounds.end;
}

static inline uint8_t part_marks(const struct code_part *part, uint64_t address) {
  return part_holds(part, address) ? part->marks[address - part->bounds.start] : 0;
}

static inline const uint8_t *part_bytes(const struct code_part *part, uint64_t address) {
  return part->bytes + (address - part->bounds.start);
}

static inline uint64_t part_offset(const struct code_part *part, uint64_t address) {
  return part->offset + (address - part->bounds.start);
}

static inline struct instruction part_decode(const struct code_part *part, uint64_t address) {
  return arch_decode(cursor_make(part_bytes(part, address), part->bounds.end - address));
}

static inline bool is_direct_jump(struct instruction instruction) {
  return instruction.operation == OPERATION_JUMP || instruction.operation == OPERATION_BRANCH;
}

static inline uint64_t target_of(uint64_t address, struct instruction instruction) {
  return address + instruction.length + (uint64_t)instruction.offset;
}
