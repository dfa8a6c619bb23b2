// jemalloc writes nothing into a block that it frees, so its own map of pages is asked. The layout
// is that of version 5 with pages of 4 KiB.
#pragma once

#include "backends/probe/heap/census.h"

void jemalloc_find_root(const struct heap_reader *reader, struct allocator_map *map);
// A block in a thread's cache counts as in use.
bool jemalloc_has_freed(const struct heap_reader *reader, const struct allocator_map *map,
                        uint64_t address, uint64_t size);
struct page_census jemalloc_census(const struct heap_reader *reader,
                                   const struct allocator_map *map, uint64_t address);
