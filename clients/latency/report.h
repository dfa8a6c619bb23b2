// What `sonde latency` prints: a table with histograms and the stacks of slow calls, or JSON.
#pragma once

#include "base/buffer.h"
#include "latency/slow_calls.h"
#include "latency/timings.h"

// Limit: slow calls in JSON. Past it: the longest are listed; the files of -o have all.
#define LIMIT_LATENCY_LISTED_CALLS 1000U

struct latency_report {
  const struct timings *timings;
  const struct profile *profile;
  struct slow_calls slow;
  uint64_t slower_than_ns; // 0 if slow calls were not kept
  uint64_t lost_stacks;
};

void latency_report_write_table(const struct latency_report *report, struct buffer *out);
void latency_report_write_json(const struct latency_report *report, struct buffer *out);
// What lowers the figures' worth, a sentence on each line.
void latency_report_write_caveats(const struct latency_report *report, struct buffer *out);
