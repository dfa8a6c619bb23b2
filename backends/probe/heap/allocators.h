// Which allocator a file has, and where to probe it.
#pragma once

#include "backends/probe/heap/notes.h"
#include "backends/probe/uprobe.h"

// Limit: probes in one file's allocator. Past it: its rarer functions have none.
#define LIMIT_HEAP_FILE_SITES 512U

enum {
  HEAP_FILE_RANGES = 128
};

// Memory that a runtime divides up by itself.
enum heap_runtime {
  HEAP_NO_RUNTIME,
  HEAP_RUNTIME_GO,
  HEAP_RUNTIME_JVM,
  HEAP_RUNTIME_V8,
  HEAP_RUNTIME_DOTNET,
  HEAP_RUNTIME_BOEHM,
  HEAP_RUNTIME_ERLANG,
};

struct heap_file {
  enum heap_allocator allocator;
  enum heap_runtime runtime;
  bool is_library, has_unseen_returns, is_python;
  // The file's own addresses of the allocator's code and of operator new, as far as they have
  // names.
  struct heap_range {
    uint64_t start, end;
  } ranges[HEAP_FILE_RANGES];
  struct heap_range variables; // its last segment
  size_t range_count, site_count;
};

// For probe_file_call. Answers with a `struct heap_file`, and then its sites.
helper_procedure heap_search_file;

bool heap_file_is_allocator_at(const struct heap_file *file, uint64_t address);
// Rounds up to a multiple of `quantum`, and to one of so many sizes between two powers of two.
uint64_t heap_size_class(uint64_t size, uint64_t quantum, unsigned steps);
// How much of the allocator's memory a request takes.
uint64_t heap_footprint(enum heap_allocator allocator, uint64_t size);
// A sentence on what memory mode cannot show of it.
const char *heap_runtime_notice(enum heap_runtime runtime);
