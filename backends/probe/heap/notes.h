// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the agent tells the program of each probe, and what the program sends back. Needs no C
// library.
#pragma once

#include <stdint.h>

// As sonde_HeapCalls.
enum heap_group {
  HEAP_GROUP_MALLOC,
  HEAP_GROUP_MMAP,
  HEAP_GROUPS,
  HEAP_GROUP_FAULTS = HEAP_GROUPS, // has no probes, and only pays for the stacks of page faults
};

// A function's arguments.
enum heap_signature {
  HEAP_FREE,           // address
  HEAP_MALLOC,         // size
  HEAP_MEMALIGN,       // anything, size
  HEAP_CALLOC,         // count, size
  HEAP_ARENA_CALLOC,   // anything, count, size
  HEAP_POSIX_MEMALIGN, // where to put the address, anything, size
  HEAP_REALLOC,        // address, size
  HEAP_ARENA_REALLOC,  // anything, address, size
  HEAP_REALLOCARRAY,   // address, count, size
  HEAP_NEW,            // size; it may throw
  HEAP_MMAP,
  HEAP_MREMAP,
  HEAP_MUNMAP,
};

enum heap_allocator {
  HEAP_NO_ALLOCATOR,
  HEAP_OTHER_ALLOCATOR,
  HEAP_GLIBC,
  HEAP_MUSL,
  HEAP_JEMALLOC,
  HEAP_TCMALLOC,
  HEAP_MIMALLOC,
};

enum heap_place {
  HEAP_AT_ENTRY,
  HEAP_AT_RETURN,    // on the instruction, which leaves the stack as it is
  HEAP_AFTER_RETURN, // a return probe
};

union heap_cookie {
  uint64_t bits;
  struct {
    uint8_t signature, allocator, place;
    uint8_t end; // the place at which the function is seen to return
  };
};

enum heap_event {
  HEAP_ALLOCATED,
  HEAP_ALLOCATED_MAPPING, // by glibc's malloc, which gives a large block a mapping of its own
  HEAP_FREED,
  HEAP_MAPPED,
  HEAP_REMAPPED,
  HEAP_UNMAPPED, // or covered by what is not counted
};

// The words of a probe_note, whose weight is the size.
struct heap_note {
  uint64_t address;
  uint64_t old_address; // that a realloc or an mremap has given up
  union {
    uint64_t entered_ns; // for a realloc, whose old block may have been given to another thread
    uint64_t old_size;   // for an mremap
  };
  uint32_t multiple; // how many such calls it stands for; 0 if it is not sampled and has no stack
  uint16_t cost_ns;  // of its hits
  uint8_t event;
  uint8_t allocator : 4, place : 4;
};

// Limit: threads that are inside a probed allocator at one instant. Past it: the call is lost, and
// counted.
#define LIMIT_HEAP_CALLING_THREADS 8192U
