// A piece of a file, in memory.
#pragma once

#include "base/cursor.h"

// Limit: one table or section, uncompressed. Past it: it is not used.
#define LIMIT_MODULE_SECTION_BYTES (UINT64_C(2048) * MIB)

// Bytes that their holder owns, followed by a NUL. Zeroed is empty.
struct blob {
  uint8_t *data;
  size_t size;
};

void blob_free(struct blob *blob);
// Returns 0, -EFBIG or -ENOMEM.
int blob_allocate(struct blob *blob, uint64_t size);

static inline struct cursor blob_cursor(const struct blob *blob, uint64_t offset) {
  struct cursor cursor = cursor_make(blob->data, blob->size);
  cursor_take(&cursor, offset);
  return cursor;
}

// The string at `offset` of a string table; "" if that is outside it.
static inline const char *blob_string(const struct blob *blob, uint64_t offset) {
  return offset < blob->size ? (const char *)blob->data + offset : "";
}

#define AUTO_BLOB CLEANUP(blob_free)

// Asks for huge pages for memory that is about to be filled. In a virtual machine, faulting in
// small pages costs more than copying into them does.
void blob_prepare_memory(void *memory, size_t size);
