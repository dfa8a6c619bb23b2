// Code run on symbols: each value is what some register held at the start, plus a constant, or what
// memory held at such an address. A path is the state after one series of instructions.
#pragma once

#include "unwind/instruction.h"

enum {
  PATH_STORE_COUNT = ARCH_HAS_LINK_REGISTER ? 24 : 16, // such CPUs have more registers to save
  UNKNOWN_DEPTH = INT32_MIN,
  // A base that stands for a stack pointer of unknown value, so that pushes can still be popped.
  LOST_SP = UINT8_MAX,
};

enum value_kind {
  VALUE_UNKNOWN,
  VALUE_CONSTANT,     // offset
  VALUE_REGISTER,     // base + offset
  VALUE_LOADED,       // memory[base + offset] + addend
  VALUE_LOADED_TWICE, // memory[memory[base + offset] + addend], behind a saved stack pointer
};

struct value {
  uint8_t kind, base;
  int16_t addend;
  int32_t offset;
};

struct path {
  uint64_t pc;
  struct value registers[GENERAL_REGISTER_COUNT];
  // A call that never returns can be followed by another function, so all after one is suspect.
  bool has_called;
  bool has_crossed_padding; // just after a call, which is how functions that end in one are parted
  bool is_after_call;
  uint8_t lost_count;
  struct value sp_at_call; // the highest
  size_t store_count;
  struct {
    struct value address, value;
  } stores[PATH_STORE_COUNT];
};

static inline bool value_is_from(struct value value, unsigned base) {
  return value.kind == VALUE_REGISTER && value.base == base;
}

static inline bool value_equals(struct value a, struct value b) {
  return value_is_from(a, b.base) && b.kind == VALUE_REGISTER && a.offset == b.offset;
}

static inline bool is_preserved(unsigned number) {
  return number < GENERAL_REGISTER_COUNT && (arch_preserved_registers & register_bit(number));
}

// Whether this is what a preserved register held at the start.
static inline bool value_is_original(struct value value) {
  return value.kind == VALUE_REGISTER && value.offset == 0 && is_preserved(value.base);
}

static inline int32_t path_depth(const struct path *path) {
  struct value sp = path->registers[ARCH_SP];
  return value_is_from(sp, ARCH_SP) ? -sp.offset : UNKNOWN_DEPTH;
}

struct value value_plus(struct value value, int32_t offset);

// How a row finds `value`, given the value of its CFA.
struct rule rule_for_value(struct value value, struct value cfa);

struct value path_load(const struct path *path, struct value address);
void path_execute(struct path *path, struct instruction instruction);

// Sets the CFA and the preserved registers' rules, for a path that has reached its function's exit.
void path_describe_exit(const struct path *path, struct value cfa, struct row *row);

// Sets the preserved registers' rules, for a path that began at its function's first instruction.
// There the CFA was `cfa_offset` above the stack pointer.
void path_describe_saves(const struct path *path, int32_t cfa_offset, struct row *row);
