// Numbers distinct byte strings 0, 1, 2... in order of first sight. Zeroed is empty.
// A struct used as a key must have no padding.
#pragma once

#include "base/macros.h"

struct interner {
  struct interner_key *keys;
  size_t count, capacity;
  uint32_t *slots;
  size_t slot_count;
  struct interner_block *blocks;
};

void interner_free(struct interner *interner);
// Sets `*id`. Returns 1 for a new key, 0 for a known one, or -ENOMEM.
int interner_add(struct interner *interner, const void *key, size_t size, uint32_t *id);
bool interner_find(const struct interner *interner, const void *key, size_t size, uint32_t *id);
// The stored copy: 8-byte aligned, followed by a NUL, and valid until interner_free.
const void *interner_key(const struct interner *interner, uint32_t id);
size_t interner_key_size(const struct interner *interner, uint32_t id);
// The stored copy of a C string, or NULL when out of memory.
const char *interner_text(struct interner *interner, const char *text);
