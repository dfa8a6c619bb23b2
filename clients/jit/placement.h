// Where a linker has put each function, which it does not say. A section is recognized by its
// bytes outside relocations. Sections that look alike are told apart by the calls that lead to
// them, and failing that get no name.
#pragma once

#include "base/buffer.h"
#include "jit/objects.h"

struct placed_function {
  uint64_t address, size;
  const char *name; // belongs to the objects
  bool is_global;
  const struct piece *piece;
};

// Appends to `functions`, as struct placed_function and in order of address, those in the linked
// code of one object, which lies at `address`. Running out of memory sets its `failed`.
void placement_find(const struct objects *objects, uint64_t address, const uint8_t *code,
                    size_t size, struct buffer *functions);
