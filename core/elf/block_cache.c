#include "elf/block_cache.h"

#include "base/hash.h"

// Limit: cached contents of files. Past it: blocks are read again.
#define LIMIT_BLOCK_CACHE_BYTES (512 * KIB)

enum {
  // Reads are scattered and short, and the system call costs more than copying this much.
  BLOCK_BYTES = 1024,
  BLOCK_COUNT = LIMIT_BLOCK_CACHE_BYTES / BLOCK_BYTES,
  WAYS = 4,
};

struct block {
  uint64_t serial, number;
  uint32_t last_use;
  uint16_t size;
  uint16_t storage; // counted from 1, and handed out in order so that few pages are touched
};

struct block_cache {
  uint32_t clock;
  uint16_t storage_used;
  struct block sets[BLOCK_COUNT / WAYS][WAYS];
  uint8_t storage[BLOCK_COUNT][BLOCK_BYTES];
};

struct block_cache *block_cache_new(void) {
  struct block_cache *cache = malloc(sizeof *cache);
  if (cache)
    memset(cache, 0, offsetof(struct block_cache, storage));
  return cache;
}

void block_cache_free(struct block_cache *cache) {
  free(cache);
}

static struct cursor block_get(struct block_cache *cache, struct elf_source *source,
                               uint64_t number) {
  struct block *set = cache->sets[hash_u64((source->serial << 40) ^ number) % (BLOCK_COUNT / WAYS)];
  struct block *oldest = set;
  uint32_t now = ++cache->clock;
  for (struct block *block = set; block < set + WAYS; block++) {
    if (block->number == number && block->serial == source->serial) {
      block->last_use = now;
      return cursor_make(cache->storage[block->storage - 1], block->size);
    }
    if (now - block->last_use > now - oldest->last_use)
      oldest = block;
  }
  if (!oldest->storage)
    oldest->storage = ++cache->storage_used;
  uint8_t *bytes = cache->storage[oldest->storage - 1];
  ssize_t got = elf_source_read(source, bytes, BLOCK_BYTES, number * BLOCK_BYTES);
  oldest->serial = got > 0 ? source->serial : 0;
  oldest->number = got > 0 ? number : UINT64_MAX;
  oldest->size = (uint16_t)MAX(got, 0);
  oldest->last_use = now;
  return cursor_make(bytes, oldest->size);
}

struct cursor block_cache_read(struct block_cache *cache, const struct file_range *range,
                               uint64_t offset, void *out, size_t size) {
  struct cursor result = cursor_make(out, size);
  if (cache ? offset > range->size || size > range->size - offset
            : file_range_read(range, offset, out, size) < 0)
    cursor_fail(&result);
  for (size_t done = 0; cache && done < size && !result.failed;) {
    uint64_t position = range->offset + offset + done;
    size_t wanted = MIN(size - done, BLOCK_BYTES - position % BLOCK_BYTES);
    struct cursor block = block_get(cache, range->source, position / BLOCK_BYTES);
    cursor_take(&block, position % BLOCK_BYTES);
    const uint8_t *bytes = cursor_take(&block, wanted);
    if (bytes)
      memmove((uint8_t *)out + done, bytes, wanted);
    else
      cursor_fail(&result);
    done += wanted;
  }
  return result;
}

struct cursor block_cache_read_some(struct block_cache *cache, const struct file_range *range,
                                    uint64_t offset, void *out, size_t size) {
  if (offset < range->size)
    size = MIN(size, range->size - offset);
  return block_cache_read(cache, range, offset, out, size);
}
