// A hash table from 64-bit keys to non-NULL pointers that it does not own. Zeroed is empty.
#pragma once

#include "base/macros.h"

struct table_entry {
  uint64_t key;
  void *value;
};

struct table {
  struct table_entry *entries;
  size_t capacity, count;
};

void table_free(struct table *table);
void *table_get(const struct table *table, uint64_t key);
// Adds or replaces. Returns 0 or -ENOMEM.
int table_put(struct table *table, uint64_t key, void *value);
// Returns the value that was removed, or NULL.
void *table_remove(struct table *table, uint64_t key);
// The entry after `entry`, or the first for NULL.
struct table_entry *table_next(const struct table *table, struct table_entry *entry);

// The body must not add or remove entries.
#define TABLE_FOR_EACH(entry, table)                                                               \
  for (struct table_entry * (entry) = table_next(table, NULL); (entry);                            \
       (entry) = table_next(table, entry))
