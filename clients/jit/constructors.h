// Static constructors, which llvm-jitlink drops with the .init_array sections that list them. In
// a copy of the object, each such section gets a global symbol, so that the linker keeps it, and a
// trailer by which it is found again among the linked data.
#pragma once

#include "base/buffer.h"

struct constructor {
  uint64_t rank; // lower ones run first
  uint64_t address;
};

// Zeroed is empty.
struct constructors {
  uint64_t marker[2];  // random, so that no data has it by chance
  uint32_t count;      // in the objects
  struct buffer found; // struct constructor
};

// Changes the object in `file`. Returns 1 if it did, 0 if it has no constructors or is not a plain
// 64-bit object, or a negative errno.
int constructors_mark(struct constructors *constructors, struct buffer *file);
// Takes those in a linked segment. Running out of memory sets `found.failed`.
void constructors_find(struct constructors *constructors, const uint8_t *bytes, size_t size);
// Those found, in the order in which they are to run.
const struct constructor *constructors_sorted(struct constructors *constructors, size_t *count);
