#include "base/interner.h"

#include "base/array.h"
#include "base/hash.h"
#include <assert.h>
#include <errno.h>

struct interner_key {
  const void *bytes;
  uint32_t size, hash;
};

struct interner_block {
  struct interner_block *next;
  size_t used, capacity;
  _Alignas(8) char bytes[];
};

void interner_free(struct interner *interner) {
  while (interner->blocks) {
    struct interner_block *block = interner->blocks;
    interner->blocks = block->next;
    free(block);
  }
  free(interner->keys);
  free(interner->slots);
  *interner = (struct interner){0};
}

// A slot holds an id plus one, or zero when free.
static uint32_t *interner_slot(const struct interner *interner, const struct interner_key *key) {
  size_t mask = interner->slot_count - 1;
  for (size_t index = key->hash & mask;; index = (index + 1) & mask) {
    uint32_t *slot = &interner->slots[index];
    if (!*slot)
      return slot;
    const struct interner_key *held = &interner->keys[*slot - 1];
    if (held->hash == key->hash && held->size == key->size &&
        (!key->size || memcmp(held->bytes, key->bytes, key->size) == 0))
      return slot;
  }
}

static int interner_grow(struct interner *interner) {
  size_t slot_count = MAX(interner->slot_count * 2, 64U);
  uint32_t *slots = calloc(slot_count, sizeof *slots);
  if (!slots)
    return -ENOMEM;
  free(interner->slots);
  interner->slots = slots;
  interner->slot_count = slot_count;
  for (uint32_t id = 0; id < interner->count; id++)
    *interner_slot(interner, &interner->keys[id]) = id + 1;
  return 0;
}

static const void *interner_store(struct interner *interner, const void *key, size_t size) {
  size_t padded = (size + 8) & ~(size_t)7;
  struct interner_block *block = interner->blocks;
  if (!block || block->capacity - block->used < padded) {
    size_t capacity = MAX(padded, block ? 64 * KIB : 2 * KIB);
    block = malloc(sizeof *block + capacity);
    if (!block)
      return NULL;
    *block = (struct interner_block){.next = interner->blocks, .capacity = capacity};
    interner->blocks = block;
  }
  char *copy = block->bytes + block->used;
  block->used += padded;
  if (size)
    memcpy(copy, key, size);
  copy[size] = 0;
  return copy;
}

int interner_add(struct interner *interner, const void *key, size_t size, uint32_t *id) {
  if (size > UINT32_MAX || interner->count >= INT32_MAX ||
      ARRAY_RESERVE(interner->keys, interner->capacity, interner->count + 1) < 0 ||
      (interner->count * 2 >= interner->slot_count && interner_grow(interner) < 0))
    return -ENOMEM;
  struct interner_key wanted = {key, (uint32_t)size,
                                (uint32_t)hash_bytes_from(hash_secret, key, size)};
  uint32_t *slot = interner_slot(interner, &wanted);
  bool is_new = !*slot;
  if (is_new) {
    wanted.bytes = interner_store(interner, key, size);
    if (!wanted.bytes)
      return -ENOMEM;
    interner->keys[interner->count++] = wanted;
    *slot = (uint32_t)interner->count;
  }
  *id = *slot - 1;
  return is_new;
}

bool interner_find(const struct interner *interner, const void *key, size_t size, uint32_t *id) {
  if (!interner->count || size > UINT32_MAX)
    return false;
  struct interner_key wanted = {key, (uint32_t)size,
                                (uint32_t)hash_bytes_from(hash_secret, key, size)};
  uint32_t slot = *interner_slot(interner, &wanted);
  if (slot)
    *id = slot - 1;
  return slot != 0;
}

const void *interner_key(const struct interner *interner, uint32_t id) {
  assert(id < interner->count);
  return interner->keys[id].bytes;
}

size_t interner_key_size(const struct interner *interner, uint32_t id) {
  assert(id < interner->count);
  return interner->keys[id].size;
}

const char *interner_text(struct interner *interner, const char *text) {
  uint32_t id;
  return interner_add(interner, text, strlen(text), &id) < 0 ? NULL : interner_key(interner, id);
}
