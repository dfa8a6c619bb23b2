// Small reads of files, served from a fixed number of recently used blocks.
#pragma once

#include "elf/source.h"

struct block_cache;

struct block_cache *block_cache_new(void);
void block_cache_free(struct block_cache *cache);

// The `size` bytes at `offset` in `range`, copied to `out`. The cursor is failed if any of them
// lies outside the range or cannot be read. With a NULL cache, the source is asked each time.
struct cursor block_cache_read(struct block_cache *cache, const struct file_range *range,
                               uint64_t offset, void *out, size_t size);

// The same, but stops at the end of the range.
struct cursor block_cache_read_some(struct block_cache *cache, const struct file_range *range,
                                    uint64_t offset, void *out, size_t size);
