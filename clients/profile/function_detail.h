// One function seen closely: who calls it, what it calls, and its lines.
#pragma once

#include "profile/ranking.h"

// A sample counts once for a neighbour or a line, however deep the recursion.
struct neighbour {
  const struct call_frame *frame;
  uint64_t weight;
};

// Each array is heaviest first. Zeroed is empty.
struct neighbours {
  struct neighbour *callers, *callees;
  size_t caller_count, callee_count;
};

// Returns 0 or -ENOMEM.
int neighbours_find(struct neighbours *neighbours, struct ranking *ranking,
                    const struct call_frame *frame);
void neighbours_free(struct neighbours *neighbours);

struct source_line {
  const char *file; // "" if unknown
  uint32_t number;  // 0 if unknown
  uint64_t self, total;
};

// By file, then by number. Zeroed is empty.
struct source_lines {
  struct source_line *all;
  size_t count, capacity;
};

// Returns 0 or -ENOMEM.
int source_lines_find(struct source_lines *lines, const struct profile *profile,
                      const struct call_frame *frame);
void source_lines_free(struct source_lines *lines);
