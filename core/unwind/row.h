// A row says how to get a caller's registers from those of its callee, for a range of addresses.
// Every source of rules yields rows. The CFA is the stack pointer that the caller will see.
#pragma once

#include "unwind/arch.h"
#include "unwind/stack.h"

// Limit: expressions at one address. Past it: the rules are not used.
#define LIMIT_UNWIND_EXPRESSION_BYTES 160U

enum rule_kind {
  RULE_UNSET,      // unchanged if calls preserve the register, and otherwise unknown
  RULE_UNDEFINED,  // unknown; for the return address, there is no caller
  RULE_SAME,       // unchanged
  RULE_CFA,        // CFA + offset
  RULE_REGISTER,   // register `base` + offset
  RULE_EXPRESSION, // the result of `size` bytes at `offset` in the row's expressions
};

struct rule {
  uint8_t kind;
  uint8_t base;
  uint8_t size;
  bool is_address; // the value is in memory, at the address that the rule gives
  int32_t offset;
};

struct row {
  uint64_t start, end;
  struct rule cfa;
  int32_t cfa_addend; // added after the load, if the CFA's rule has one
  struct rule registers[ARCH_REGISTER_COUNT];
  // Bit N: register N was saved below the stack pointer, rather than pushed and since popped.
  uint64_t in_red_zone;
  uint8_t return_register;
  bool is_signal_frame; // the caller's pc is the next instruction to run, not a return address
  bool is_clone_return; // a new thread, for which the system call returned 0, has no caller here
  bool has_left_stack;  // the code has switched stacks, so its caller is not in the copy
  bool has_loose_cfa;   // the caller's stack pointer may be above the CFA
  uint8_t expressions[LIMIT_UNWIND_EXPRESSION_BYTES];
};

// The outcome of a search for a row.
enum lookup {
  LOOKUP_FOUND,
  LOOKUP_NONE,
  LOOKUP_BAD,
  LOOKUP_AGAIN, // a slice of an index was built
};

static inline uint64_t register_bit(unsigned number) {
  return UINT64_C(1) << number;
}

static inline struct rule rule_saved_at(int32_t cfa_offset) {
  return (struct rule){.kind = RULE_CFA, .is_address = true, .offset = cfa_offset};
}

static inline struct rule rule_register(unsigned base, int32_t offset) {
  return (struct rule){.kind = RULE_REGISTER, .base = (uint8_t)base, .offset = offset};
}

// The row of a thread's first function.
static inline void row_set_root(struct row *row) {
  row->return_register = ARCH_RETURN_ADDRESS;
  row->registers[ARCH_RETURN_ADDRESS].kind = RULE_UNDEFINED;
}

// Empties a row, keeping its range.
static inline void row_clear(struct row *row) {
  *row = (struct row){.start = row->start, .end = row->end, .return_register = ARCH_RETURN_ADDRESS};
}

// Narrows a row's range to the side of [start, end) on which `address` lies.
static inline void row_exclude(struct row *row, uint64_t address, uint64_t start, uint64_t end) {
  if (address < start)
    row->end = MIN(row->end, start);
  else
    row->start = MAX(row->start, end);
}

enum step {
  STEP_DONE,
  STEP_ROOT,
  STEP_OUTSIDE_COPY,
  STEP_UNKNOWN_REGISTER,
  STEP_BAD,
};

// Turns `registers` into the caller's if it returns STEP_DONE, and otherwise leaves them alone.
// `bias` relocates the addresses in expressions.
enum step row_apply(const struct row *row, const struct stack_copy *stack, uint64_t bias,
                    struct unwind_registers *registers);
