// A window of history, cut into parts that a server takes. A part is a run of the window's rows,
// which are its samples in time order: so they are the same whatever names their frames get.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

// Zeroed is none.
struct window {
  struct profile *profile;
  uint32_t *order, count; // of its rows
};

// What this server has been found to take.
struct part_limits {
  uint32_t rows;
  bool is_exact;       // just that many rows, as they may have been stored already
  bool has_few_series; // no labels on samples, each value of which would be a series
};

struct part {
  uint32_t rows, stacks;
  size_t bytes; // uncompressed
  uint64_t samples;
};

// Takes the profile, which has exact times. Returns 0 or -ENOMEM.
int window_open(struct window *window, struct profile **profile);
void window_close(struct window *window);
// Writes as many rows from `first` on as fit, but at least one, as pprof.
int window_write_part(const struct window *window, uint32_t first, const struct part_limits *limits,
                      struct buffer *out, struct part *part, struct error *error);
