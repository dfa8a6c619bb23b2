// How far a capture can be trusted, and what it cost: as one line, and as JSON.
#pragma once

#include "capture/capture.h"

struct quality {
  const struct capture *capture;
  struct naming_totals naming;
};

void quality_write_line(const struct quality *quality, struct buffer *out);
void quality_write_json(const struct quality *quality, struct buffer *out);
// On standard error: what the user could do for a better profile, if anything.
void quality_advise(const struct quality *quality);

uint64_t tallies_sum(const sonde_Tally *tallies, size_t count);
// The capture's length, also after a lost connection.
uint64_t capture_duration_ns(const struct capture *capture);

// The named profile of a capture that has ended, with its title and quality line. Fills in
// `quality`. NULL when out of memory.
struct profile *capture_build_profile(struct capture *capture, struct quality *quality);
