// Reading saved profiles, whose formats are told by their contents.
#pragma once

#include "base/buffer.h"
#include "formats/input_limits.h"
#include "profile/filter.h"
#include "symbols/module_names.h"

// Zeroed takes every sample, as it is.
struct input_options {
  const char *value; // the sample type to count, or NULL for the usual
  struct profile_filter filter;
  bool needs_no_times, needs_only_coarse_times;
  const struct symbol_options *symbols; // to name frames again, or NULL
};

// Merges the files. "-" is standard input.
int profile_read_all(char *const *paths, size_t count, const struct input_options *options,
                     struct profile **profile, struct error *error);
// The same for bytes in memory, which it takes.
int profile_parse(struct buffer *data, const char *value, struct profile **profile,
                  struct error *error);
