// The hottest functions of a profile, or those that changed most between two, as text or JSON.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

struct listing_options {
  size_t rows;
  bool as_json;
  bool skips_mute;  // callers that say nothing: those without a name, and those that start threads
  bool has_heading; // above a table: each profile's title, total and quality line
};

// `old` is NULL for a single profile.
int listing_write(const struct profile *profile, const struct profile *old,
                  const struct listing_options *options, struct buffer *out, struct error *error);
