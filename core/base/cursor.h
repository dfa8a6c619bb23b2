// The one way to read untrusted bytes. A read past the end yields zero and marks the cursor as
// failed for good, so a parser reads a whole structure and checks once. All little-endian.
#pragma once

#include "base/macros.h"
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "sonde needs a little-endian CPU");

struct cursor {
  const uint8_t *at, *end;
  bool failed;
};

static inline struct cursor cursor_make(const void *data, size_t size) {
  const uint8_t *start = data ? data : (const uint8_t *)"";
  return (struct cursor){.at = start, .end = start + (data ? size : 0)};
}

static inline size_t cursor_left(const struct cursor *cursor) {
  return (size_t)(cursor->end - cursor->at);
}

static inline void cursor_fail(struct cursor *cursor) {
  cursor->at = cursor->end;
  cursor->failed = true;
}

// Returns the next `size` bytes, or NULL.
static inline const uint8_t *cursor_take(struct cursor *cursor, uint64_t size) {
  if (UNLIKELY(size > cursor_left(cursor))) {
    cursor_fail(cursor);
    return NULL;
  }
  const uint8_t *start = cursor->at;
  cursor->at += size;
  return start;
}

// Splits off the next `size` bytes as a cursor of their own.
static inline struct cursor cursor_slice(struct cursor *cursor, uint64_t size) {
  struct cursor slice = cursor_make(cursor_take(cursor, size), (size_t)size);
  slice.failed = cursor->failed;
  return slice;
}

// An unsigned integer of up to 8 bytes.
static inline uint64_t cursor_uint(struct cursor *cursor, size_t size) {
  uint64_t value = 0;
  const uint8_t *bytes = cursor_take(cursor, size);
  if (LIKELY(bytes))
    memcpy(&value, bytes, MIN(size, sizeof value));
  return value;
}

static inline uint8_t cursor_u8(struct cursor *cursor) {
  return (uint8_t)cursor_uint(cursor, 1);
}

static inline uint16_t cursor_u16(struct cursor *cursor) {
  return (uint16_t)cursor_uint(cursor, 2);
}

static inline uint32_t cursor_u32(struct cursor *cursor) {
  return (uint32_t)cursor_uint(cursor, 4);
}

static inline uint64_t cursor_u64(struct cursor *cursor) {
  return cursor_uint(cursor, 8);
}

static inline uint64_t cursor_leb128(struct cursor *cursor, bool is_signed) {
  uint64_t value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    uint8_t byte = cursor_u8(cursor);
    value |= (uint64_t)(byte & 0x7f) << shift;
    if (byte & 0x80)
      continue;
    if (is_signed && (byte & 0x40) && shift + 7 < 64)
      value |= UINT64_MAX << (shift + 7);
    return cursor->failed ? 0 : value;
  }
  cursor_fail(cursor);
  return 0;
}

// DWARF's ULEB128, which is also protobuf's varint.
static inline uint64_t cursor_varint(struct cursor *cursor) {
  return cursor_leb128(cursor, false);
}

static inline int64_t cursor_sleb128(struct cursor *cursor) {
  return (int64_t)cursor_leb128(cursor, true);
}

// A NUL-terminated string inside the bytes; "" on failure.
static inline const char *cursor_string(struct cursor *cursor) {
  const uint8_t *nul = memchr(cursor->at, 0, cursor_left(cursor));
  if (!nul) {
    cursor_fail(cursor);
    return "";
  }
  const char *start = (const char *)cursor->at;
  cursor->at = nul + 1;
  return start;
}
