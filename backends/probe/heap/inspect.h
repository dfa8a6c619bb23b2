// Looks at a running process from outside: how much memory it has, how much of each block is in
// memory, whether a block has been freed while nothing was probed, and what is in a touched page.
// It stops nothing, and reads no page that is not in memory.
#pragma once

#include "backends/probe/heap/census.h"
#include "backends/probe/heap/notes.h"
#include "helper/call.h"

// Limit: blocks looked at in one inspection. Past it: the others have their turn in the next.
#define LIMIT_HEAP_INSPECTED_BLOCKS 750U
// Limit: touched pages looked at in one inspection. Past it: the same.
#define LIMIT_HEAP_INSPECTED_TOUCHES 300U
// Limit: pages of one block whose presence is read. Past it: evenly spread parts stand for it.
#define LIMIT_HEAP_INSPECTED_PAGES 16384U

struct inspected_block {
  uint64_t id, address, size;
  enum heap_allocator allocator; // HEAP_NO_ALLOCATOR to read none of its bytes
  bool has_words;
  uint64_t words[2]; // its first, as they were at its first inspection

  // The answer.
  bool is_known, is_free;
  uint64_t resident_bytes;
};

struct inspected_touch {
  uint64_t id, address;
  uint64_t bytes; // as last found, or 0; the answer replaces it
  struct page_census census;
};

struct inspection {
  uint32_t tid, count, touch_count;
  uint32_t allocators;                  // as in heap_process
  struct allocator_map glibc, jemalloc; // the answer may have their roots
  // The answer. Its sizes are read before the blocks.
  uint64_t time_ns, anonymous_bytes, writable_bytes;
  bool is_denied;
  struct inspected_block blocks[]; // and then the touches
};

static inline struct inspected_touch *inspection_touches(const struct inspection *inspection) {
  return (struct inspected_touch *)(inspection->blocks + inspection->count);
}

// Answers with the request, filled in. Fails if the process has no memory left.
helper_procedure heap_inspect;
