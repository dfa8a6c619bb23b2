// Instructions that have to run without a trap between them, or else fail and start again. A step
// takes them as one: the thread runs freely, to a trap at each way out.
#pragma once

#include "base/macros.h"

enum {
  SEQUENCE_EXITS = 4,
  SEQUENCE_REACH_BYTES = 160, // none has code further than this from any of its instructions
};

// Zeroed is none.
struct sequence {
  uint64_t start, end;
  uint64_t exits[SEQUENCE_EXITS];
  size_t exit_count;
};

static inline bool sequence_has_exit(const struct sequence *sequence, uint64_t address) {
  for (size_t i = 0; i < sequence->exit_count; i++)
    if (sequence->exits[i] == address)
      return true;
  return false;
}
