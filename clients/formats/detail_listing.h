// The callers and callees of chosen functions, or their time by source line, as text or JSON.
#pragma once

#include "formats/listing.h"

struct detail_options {
  // A whole name, or else a regular expression. Either may be NULL.
  const char *callers_of, *lines_of;
  const char *source_dir; // where else to look for source files, or NULL
};

// -ENOENT if no function matches, or if the profile has no lines for it.
int detail_listing_write(const struct profile *profile, const struct listing_options *options,
                         const struct detail_options *details, struct buffer *out,
                         struct error *error);
