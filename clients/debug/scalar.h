// Numbers and pointers of the target, to and from text.
#pragma once

#include "base/buffer.h"
#include "base/error.h"

struct scalar_type {
  enum {
    SCALAR_SIGNED,
    SCALAR_UNSIGNED,
    SCALAR_BOOLEAN,
    SCALAR_FLOAT,
    SCALAR_POINTER,
  } kind;
  unsigned size; // 1 to 8 bytes; 4 or 8 for a float
};

// The value is in the low `size` bytes of `bits`.
void scalar_write(struct scalar_type type, uint64_t bits, struct buffer *out);
// Refuses what does not fit. Integers are decimal, or hexadecimal after 0x.
int scalar_parse(struct scalar_type type, const char *text, uint64_t *bits, struct error *error);
