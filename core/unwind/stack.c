#include "unwind/stack.h"

// A word may lie across two pieces that touch.
bool stack_read_pieces(const struct stack_copy *stack, uint64_t address, size_t size,
                       uint64_t *value) {
  for (size_t done = 0, count; done < size; done += count) {
    const struct unwind_piece *piece = stack_piece(stack, address + done);
    if (!piece)
      return false;
    uint64_t offset = address + done - piece->start;
    count = MIN(size - done, piece->size - offset);
    memcpy((uint8_t *)value + done, piece->bytes + offset, count);
  }
  return true;
}
