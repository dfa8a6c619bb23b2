// Interned stacks: a tree in which each node is a frame below its caller. A node's number is the
// stack's number on the wire. Zeroed is empty.
//
// A node is kept only as a 64-bit hash of its whole path, so a known stack costs one probe however
// deep it is. With a full table, one lookup in 10^14 would mistake one stack for another.
#pragma once

#include "profile/walk.h"

enum {
  STACK_ROOT,
  STACK_TRUNCATED_ROOT,
  STACK_FIRST,
};

struct stack_table {
  struct stack_slot *slots;
  size_t count, slot_count;
  uint64_t *path; // the hashes of one stack's nodes, innermost first
  size_t path_capacity;
};

struct stack_entry {
  uint32_t number;
  size_t new_frames;   // how many of the innermost frames were not in the table
  uint32_t new_caller; // the stack that they hang from
};

void stack_table_free(struct stack_table *table);
void stack_table_clear(struct stack_table *table);
// Returns 0, -ENOSPC if the table must be cleared first, or -ENOMEM.
int stack_table_intern(struct stack_table *table, const struct stack *stack,
                       struct stack_entry *entry);

static inline uint32_t frame_module_id(const struct unwind_frame *frame) {
  return frame->module ? ((const struct module *)frame->module)->id : 0;
}
