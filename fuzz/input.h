// An input in the forms that parsers take.
#pragma once

#include "base/buffer.h"

// Up to the first NUL, in an allocation of its exact size. A byte of 0xff repeats the eight bytes
// before it 128 times, so that a short input can be a text that is longer than any buffer.
char *input_text(const uint8_t *data, size_t size);

// A file in memory with these contents.
int input_file(const void *data, size_t size);

struct input_path {
  char text[32];
};

struct input_path input_path(int fd);

bool bytes_equal(const struct buffer *buffer, const void *data, size_t size);
bool text_is_printable(const char *text);
