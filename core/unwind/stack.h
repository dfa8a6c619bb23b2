// The parts of a thread's stacks that were copied, read by their addresses in the target.
#pragma once

#include "base/macros.h"
#include <string.h>

struct unwind_piece {
  uint64_t start;
  const uint8_t *bytes; // any alignment
  size_t size;
};

struct stack_copy {
  // The piece in which reads are expected.
  const uint8_t *bytes;
  uint64_t start, size;
  uint64_t red_zone_guess; // unless 0, what an expression finds just below that piece
  // All of the pieces, if there is more than one.
  struct unwind_piece first;
  const struct unwind_piece *others;
  size_t other_count;
};

// The piece that holds `address`, or NULL.
static inline const struct unwind_piece *stack_piece(const struct stack_copy *stack,
                                                     uint64_t address) {
  if (address - stack->first.start < stack->first.size)
    return &stack->first;
  for (size_t i = 0; i < stack->other_count; i++)
    if (address - stack->others[i].start < stack->others[i].size)
      return &stack->others[i];
  return NULL;
}

// Makes reads near `address` the quick ones.
static inline void stack_focus(struct stack_copy *stack, uint64_t address) {
  const struct unwind_piece *piece =
      LIKELY(address - stack->start < stack->size) ? NULL : stack_piece(stack, address);
  if (!piece)
    return;
  stack->bytes = piece->bytes;
  stack->start = piece->start;
  stack->size = piece->size;
}

bool stack_read_pieces(const struct stack_copy *stack, uint64_t address, size_t size,
                       uint64_t *value);

// Reads up to 8 bytes. False if they were not copied.
static inline bool stack_read(const struct stack_copy *stack, uint64_t address, size_t size,
                              uint64_t *value) {
  uint64_t offset = address - stack->start, word = 0;
  if (LIKELY(offset < stack->size && stack->size - offset >= size))
    memcpy(&word, stack->bytes + offset, size);
  else if (!stack->other_count || !stack_read_pieces(stack, address, size, &word))
    return false;
  *value = word;
  return true;
}
