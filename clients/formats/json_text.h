// JSON written straight into a buffer. A trace or a page has millions of values, and a document
// tree for them would cost many times more than capturing them did.
#pragma once

#include "base/buffer.h"
#include "base/macros.h"
#include <string.h>

static inline void json_put_raw(struct buffer *out, const char *text, size_t size) {
  // Inline, so that a literal is copied with a few moves.
  bool has_room =
      out->data && (size_t)(out->data - out->memory) + out->size + size <= out->capacity;
  uint8_t *room = LIKELY(has_room) ? out->data + out->size : buffer_reserve(out, size);
  if (room) {
    memcpy(room, text, size);
    out->size += size;
  }
}

static inline void json_put(struct buffer *out, const char *text) {
  json_put_raw(out, text, strlen(text));
}

void json_put_number(struct buffer *out, uint64_t number);
// Nanoseconds as microseconds, with all three decimals.
void json_put_microseconds(struct buffer *out, uint64_t ns);
// Quoted and escaped. A byte that is not part of printable UTF-8 becomes '?'.
void json_put_text(struct buffer *out, const char *text, size_t size);
