// One sample of one running thread, by a perf event that then turns itself off. Opening one can
// wait, so it belongs in a child.
#pragma once

#include "profile/sample.h"

// Zeroed is closed.
struct single_sample {
  struct perf_event_mmap_page *ring;
  int fd; // readable once the sample has been taken
};

int single_sample_open(struct single_sample *sample, uint32_t tid);
void single_sample_close(struct single_sample *sample);
// False if there is none yet. Fills in all but the header; the stack lasts until the close.
bool single_sample_take(const struct single_sample *sample, struct raw_sample *raw);
