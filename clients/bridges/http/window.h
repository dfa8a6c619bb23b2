// A window of history, cut into parts that a server takes. A part is a run of the window's rows.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/sample_totals.h"

// Zeroed is none.
struct window {
  struct profile *profile;
  struct sample_totals totals;
};

// What this server has been found to take.
struct part_limits {
  uint32_t rows;
  size_t bytes;        // uncompressed
  bool has_few_series; // no labels on samples, each value of which would be a series
};

struct part {
  uint32_t rows;
  size_t bytes;
  uint64_t samples;
};

// Takes the profile. Returns 0 or -ENOMEM.
int window_open(struct window *window, struct profile **profile);
void window_close(struct window *window);
// Writes as many rows from `first` on as fit, but at least one, as pprof.
int window_write_part(const struct window *window, uint32_t first, const struct part_limits *limits,
                      struct buffer *out, struct part *part, struct error *error);
