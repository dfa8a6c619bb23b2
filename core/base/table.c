#include "base/table.h"

#include "base/hash.h"
#include <assert.h>
#include <errno.h>

void table_free(struct table *table) {
  free(table->entries);
  *table = (struct table){0};
}

static struct table_entry *table_slot(const struct table *table, uint64_t key) {
  size_t mask = table->capacity - 1;
  size_t index = hash_u64(key ^ hash_secret) & mask;
  while (table->entries[index].value && table->entries[index].key != key)
    index = (index + 1) & mask;
  return &table->entries[index];
}

void *table_get(const struct table *table, uint64_t key) {
  return table->count ? table_slot(table, key)->value : NULL;
}

static int table_grow(struct table *table) {
  struct table grown = {.capacity = MAX(table->capacity * 2, 16U), .count = table->count};
  grown.entries = calloc(grown.capacity, sizeof *grown.entries);
  if (!grown.entries)
    return -ENOMEM;
  TABLE_FOR_EACH (entry, table)
    *table_slot(&grown, entry->key) = *entry;
  free(table->entries);
  *table = grown;
  return 0;
}

int table_put(struct table *table, uint64_t key, void *value) {
  assert(value);
  if (table->count * 4 >= table->capacity * 3 && table_grow(table) < 0)
    return -ENOMEM;
  struct table_entry *slot = table_slot(table, key);
  table->count += !slot->value;
  *slot = (struct table_entry){key, value};
  return 0;
}

void *table_remove(struct table *table, uint64_t key) {
  if (!table->count)
    return NULL;
  struct table_entry *slot = table_slot(table, key);
  void *removed = slot->value;
  if (!removed)
    return NULL;

  // Entries that probed past the hole move back into it, so there are no tombstones.
  size_t mask = table->capacity - 1;
  size_t hole = (size_t)(slot - table->entries);
  for (size_t next = (hole + 1) & mask; table->entries[next].value; next = (next + 1) & mask) {
    size_t home = hash_u64(table->entries[next].key ^ hash_secret) & mask;
    if (((next - home) & mask) >= ((next - hole) & mask)) {
      table->entries[hole] = table->entries[next];
      hole = next;
    }
  }
  table->entries[hole].value = NULL;
  table->count--;
  return removed;
}

struct table_entry *table_next(const struct table *table, struct table_entry *entry) {
  for (size_t i = entry ? (size_t)(entry - table->entries) + 1 : 0; i < table->capacity; i++)
    if (table->entries[i].value)
      return &table->entries[i];
  return NULL;
}
