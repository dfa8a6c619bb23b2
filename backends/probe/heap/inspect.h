// Looks at a running process from outside: how much memory it has, how much of each block is in
// memory, and whether a block has been freed while nothing was probed. It stops nothing, and reads
// no page that is not in memory.
#pragma once

#include "backends/probe/heap/jemalloc.h"
#include "backends/probe/heap/notes.h"
#include "helper/call.h"

// Limit: blocks looked at in one inspection. Past it: the others have their turn in the next.
#define LIMIT_HEAP_INSPECTED_BLOCKS 1000U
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

struct inspection {
  uint32_t tid, count;
  struct jemalloc_map jemalloc; // the answer may have its root
  // The answer. Its sizes are read before the blocks.
  uint64_t time_ns, anonymous_bytes, writable_bytes;
  bool is_denied;
  struct inspected_block blocks[];
};

// Answers with the request, filled in. Fails if the process has no memory left.
helper_procedure heap_inspect;
