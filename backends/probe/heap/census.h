// What an allocator's own records say of a page, and where those records are.
#pragma once

#include "backends/probe/heap/reader.h"
#include "proto/heap.pb.h"

enum {
  HEAP_SMALL_BLOCK_BYTES = 4096 // as in HeapResident
};

// The records have no symbol, so they are searched for. What does not check out gives no answer.
struct allocator_map {
  uint64_t data_start, data_end; // the variables of its file
  uint64_t witness;              // an address that it gave out lately
  uint64_t root;                 // 0 until it has been found
};

// As in sonde_HeapPage.
struct page_census {
  sonde_HeapContent content;
  uint32_t block_bytes;
  bool is_free;
};
