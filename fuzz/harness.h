// The entry point that libFuzzer calls with each input, and what harnesses share.
#pragma once

#include "base/cursor.h"
#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// One of several small parsers in a harness. An input begins with the letter of its part, so that
// a new part leaves the meaning of the corpus alone.
struct harness_part {
  uint8_t letter;
  void (*run)(const uint8_t *data, size_t size);
};

#define HARNESS_OF_PARTS(...)                                                                      \
  int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {                                   \
    static const struct harness_part parts[] = {__VA_ARGS__};                                      \
    for (size_t i = 0; size && i < ARRAY_SIZE(parts); i++)                                         \
      if (data[0] == parts[i].letter)                                                              \
        parts[i].run(data + 1, size - 1);                                                          \
    return 0;                                                                                      \
  }

// A 16-bit length and that many bytes, or as many as are left.
static inline struct cursor input_piece(struct cursor *input) {
  size_t size = cursor_u16(input);
  size = MIN(size, cursor_left(input));
  return cursor_make(cursor_take(input, size), size);
}
