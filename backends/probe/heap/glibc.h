// Reads glibc's chunks, and its lists of free ones. The arena's layout is that since version 2.27.
#pragma once

#include "backends/probe/heap/census.h"

// Limit: glibc's free chunks that one inspection visits, the largest first. Past it: the pages of
// the others count as in use.
#define LIMIT_HEAP_FREE_CHUNKS 512U

struct glibc_free_chunks {
  size_t count;
  struct {
    uint64_t start, size;
  } all[LIMIT_HEAP_FREE_CHUNKS];
};

// The root is the main arena.
void glibc_find_root(const struct heap_reader *reader, struct allocator_map *map);
void glibc_list_free_chunks(const struct heap_reader *reader, const struct allocator_map *map,
                            struct glibc_free_chunks *chunks);

// `first_word` is the block's, or NULL if it is as it was when the block was first looked at.
bool glibc_has_freed(const struct heap_reader *reader, uint64_t address, uint64_t size,
                     const uint64_t *first_word);
// `address` is where the page was first touched.
struct page_census glibc_census(const struct heap_reader *reader,
                                const struct glibc_free_chunks *chunks, uint64_t address);
