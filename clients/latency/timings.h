// The times of each function's calls, as the agent's records bring them. The agent is not trusted
// to be well formed. Zeroed is empty.
#pragma once

#include "base/cursor.h"
#include "base/interner.h"
#include "proto/latency_buckets.h"
#include "proto/probe.pb.h"

struct timing {
  const char *name;
  char refusal[pb_membersize(sonde_LatencyRefusal, reason)]; // of any of its copies, or ""
  bool is_probed;
  uint64_t begun, calls, total_ns, max_ns, probed_ns, unprobed_ns;
  uint64_t *buckets; // LATENCY_BUCKETS, or NULL
};

struct timings {
  struct interner names; // by number
  struct timing all[LIMIT_LATENCY_FUNCTIONS];
  sonde_LatencyState state;
  bool has_state;
  // Modules that the agent is waiting to hear of.
  uint32_t *files;
  size_t file_count, file_capacity;
};

void timings_free(struct timings *timings);
// Returns the function's number, -E2BIG if there are `most` others, or -ENOMEM.
int timings_number(struct timings *timings, const char *name, uint32_t most);
// For profile_decoder.read_other.
int timings_read_record(void *context, uint64_t type, struct cursor payload);

// Calls that began, and were not seen to return.
uint64_t timing_lost(const struct timing *timing);
// The time that so many thousandths of the calls did not exceed, within 1/64. 0 without calls.
uint64_t timing_percentile_ns(const struct timing *timing, unsigned thousandths);
