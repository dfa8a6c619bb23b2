// jemalloc writes nothing into a block that it frees, so its own map of pages is asked. The layout
// is that of version 5 with pages of 4 KiB. It has no symbol, so it is searched for, and whatever
// does not check out gives no answer.
#pragma once

#include "backends/probe/heap/reader.h"

struct jemalloc_map {
  uint64_t data_start, data_end; // the variables of its file
  uint64_t witness;              // an address that it gave out lately
  uint64_t root;                 // 0 until it has been found
};

void jemalloc_find_root(const struct heap_reader *reader, struct jemalloc_map *map);
// A block in a thread's cache counts as in use.
bool jemalloc_has_freed(const struct heap_reader *reader, const struct jemalloc_map *map,
                        uint64_t address, uint64_t size);
