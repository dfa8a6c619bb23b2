// A profile's waits as a table of groups with problems first, or as JSON with the longest first.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

struct wait_listing_options {
  const bool *chosen;      // a flag for each wait, or NULL for all
  uint64_t longer_than_ns; // that those have, for the heading
  size_t rows;             // groups of a table, or waits of JSON
  size_t columns;
  bool is_filtered;
  bool as_json;
  bool shows_idle;         // as fully as the others
  bool shows_whole_stacks; // a frame on each line
};

int wait_listing_write(const struct profile *profile, const struct wait_listing_options *options,
                       struct buffer *out, struct error *error);
