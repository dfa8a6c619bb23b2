// How far a capture can be trusted, and what it cost: as one line, and as JSON.
#pragma once

#include "capture/capture.h"
#include "formats/json_builder.h"

struct quality {
  const struct capture *capture;
  struct symbol_totals symbols;
};

void quality_write_json(const struct quality *quality, struct buffer *out);
// On standard error: what the user could do for a better profile, if anything.
void quality_advise(const struct quality *quality);

// Parts of the above, for a caller that has more to say. The accounts are the line without its
// costs. The problems are with names, a sentence on each line.
void quality_write_accounts(const struct quality *quality, struct buffer *out);
void quality_add_json(const struct quality *quality, struct json_builder *json);
void statistics_write(struct json_builder *json, struct buffer *out);
void quality_write_problems(const struct quality *quality, struct buffer *out);
void sentences_log(const struct buffer *sentences);

// The named profile of a capture that has ended, with its title and quality line. Fills in
// `quality`. NULL when out of memory.
struct profile *capture_build_profile(struct capture *capture, struct quality *quality);
// The same for samples from aggregate_take, while the capture goes on. It has no quality line.
struct profile *capture_name_samples(struct capture *capture, const struct aggregate *samples,
                                     struct quality *quality);
