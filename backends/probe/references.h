// Searches a whole file for the ways into one of its functions.
#pragma once

#include "backends/probe/code_file.h"

// Limit: a function's direct calls that are looked at. Past it: the others are learned from their
// calls.
#define LIMIT_PROBE_DIRECT_CALLS 1024U

struct references {
  uint64_t returns[LIMIT_PROBE_DIRECT_CALLS]; // after bytes that look like a direct call of it
  size_t count;
  bool has_more;   // of those
  bool has_others; // it may be jumped to, or called through a pointer
  bool is_exported;
};

// `stops_at_others` ends the search at any way but a direct call. Adds to `*read_bytes`.
int references_find(struct code_file *file, uint64_t address, bool stops_at_others,
                    struct references *references, uint64_t *read_bytes);
