// The hottest functions of a profile, or those that changed most between two, as text or JSON.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "formats/json_builder.h"
#include "profile/ranking.h"

struct listing_options {
  size_t rows;
  bool as_json;
  bool skips_mute;  // callers that say nothing: those without a name, and those that start threads
  bool has_heading; // above a table: each profile's title, total and quality line
  bool is_by_total;
};

// `old` is NULL for a single profile.
int listing_write(const struct profile *profile, const struct profile *old,
                  const struct listing_options *options, struct buffer *out, struct error *error);

// Says, a sentence on each line, what has really grown by more than this much of the old total.
// Returns whether anything has, or a negative errno.
int listing_write_regressions(const struct profile *profile, const struct profile *old,
                              double percent_allowed, struct buffer *out, struct error *error);

// The parts that other listings share.
void listing_append_heading(struct buffer *out, const char *label, const struct profile *profile);
void listing_add_summary(struct json_builder *json, json_object *out,
                         const struct profile *profile);
void listing_add_function(struct json_builder *json, json_object *out,
                          const struct ranking *ranking, const struct ranked_function *row);
// Under `key`, and as a share under `key`_percent.
void listing_add_weight(struct json_builder *json, json_object *out, const char *key,
                        const struct profile *profile, uint64_t weight);
void listing_append_json(struct json_builder *json, struct buffer *out);
