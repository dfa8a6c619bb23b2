// A growable byte queue: append at the back, consume at the front. A zeroed buffer is empty.
// A failed allocation sets `failed` and makes later appends do nothing, so a writer checks once.
#pragma once

#include "base/macros.h"

struct buffer {
  uint8_t *data; // the first unconsumed byte
  size_t size;
  uint8_t *memory;
  size_t capacity;
  bool failed;
};

enum {
  VARINT_MAX_BYTES = 10
};

// Releases the memory and leaves an empty, usable buffer.
void buffer_free(struct buffer *buffer);
void buffer_clear(struct buffer *buffer);
void buffer_consume(struct buffer *buffer, size_t size);

// Room for `size` more bytes, or NULL. Add what was written there to `buffer->size`.
uint8_t *buffer_reserve(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_append_byte(struct buffer *buffer, uint8_t byte);
void buffer_append_text(struct buffer *buffer, const char *text);
void buffer_append_varint(struct buffer *buffer, uint64_t value);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);

// The contents as a C string, valid until the next change; "" after a failure.
const char *buffer_text(struct buffer *buffer);

static inline uint8_t *varint_put(uint8_t *out, uint64_t value) {
  for (; value >= 0x80; value >>= 7)
    *out++ = (uint8_t)(value | 0x80);
  *out++ = (uint8_t)value;
  return out;
}

#define AUTO_BUFFER CLEANUP(buffer_free)
