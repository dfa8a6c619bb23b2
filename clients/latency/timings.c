#include "latency/timings.h"

#include "base/array.h"
#include "base/text.h"
#include "proto/record.h"
#include <errno.h>

void timings_free(struct timings *timings) {
  for (size_t i = 0; i < timings->names.count; i++)
    free(timings->all[i].buckets);
  interner_free(&timings->names);
  free(timings->files);
}

int timings_number(struct timings *timings, const char *name, uint32_t most) {
  uint32_t number;
  if (interner_find(&timings->names, name, strlen(name), &number))
    return (int)number;
  if (timings->names.count >= MIN(most, LIMIT_LATENCY_FUNCTIONS))
    return -E2BIG;
  if (interner_add(&timings->names, name, strlen(name), &number) < 0)
    return -ENOMEM;
  timings->all[number].name = interner_key(&timings->names, number);
  return (int)number;
}

static int read_counts(struct timings *timings, struct cursor payload) {
  sonde_LatencyCounts counts;
  if (!record_decode(payload, sonde_LatencyCounts_fields, &counts) ||
      counts.number >= timings->names.count || counts.buckets_count != counts.counts_count)
    return -EPROTO;
  struct timing *timing = &timings->all[counts.number];
  if (counts.buckets_count && !timing->buckets &&
      !(timing->buckets = calloc(LATENCY_BUCKETS, sizeof *timing->buckets)))
    return -ENOMEM;
  for (size_t i = 0; i < counts.buckets_count; i++) {
    if (counts.buckets[i] >= LATENCY_BUCKETS)
      return -EPROTO;
    timing->buckets[counts.buckets[i]] += counts.counts[i];
    timing->calls += counts.counts[i];
  }
  timing->is_probed = true;
  timing->begun = MAX(counts.begun, timing->calls);
  timing->total_ns = counts.total_ns;
  timing->max_ns = counts.max_ns;
  timing->probed_ns = counts.probed_ns;
  timing->unprobed_ns = counts.unprobed_ns;
  return 0;
}

int timings_read_record(void *context, uint64_t type, struct cursor payload) {
  struct timings *timings = context;
  sonde_LatencyFile file;
  switch (type) {
  case sonde_LatencyRecord_LATENCY_RECORD_FILE:
    if (!record_decode(payload, sonde_LatencyFile_fields, &file))
      return -EPROTO;
    if (ARRAY_RESERVE(timings->files, timings->file_capacity, timings->file_count + 1) < 0)
      return -ENOMEM;
    timings->files[timings->file_count++] = file.module;
    return 0;
  case sonde_LatencyRecord_LATENCY_RECORD_COUNTS:
    return read_counts(timings, payload);
  case sonde_LatencyRecord_LATENCY_RECORD_STATE:
    timings->has_state = record_decode(payload, sonde_LatencyState_fields, &timings->state);
    if (!timings->has_state)
      timings->state = (sonde_LatencyState){0};
    text_make_printable(timings->state.refusal);
    return timings->has_state ? 0 : -EPROTO;
  default:
    return 0;
  }
}

uint64_t timing_lost(const struct timing *timing) {
  return timing->begun - MIN(timing->begun, timing->calls);
}

uint64_t timing_percentile_ns(const struct timing *timing, unsigned thousandths) {
  uint64_t rank = (uint64_t)(((unsigned __int128)timing->calls * thousandths + 999) / 1000);
  uint64_t below = 0;
  for (size_t i = 0; rank < timing->calls && i < LATENCY_BUCKETS; i++)
    if ((below += timing->buckets[i]) >= MAX(rank, 1U))
      return MIN((latency_bucket_start(i) + latency_bucket_start(i + 1)) / 2, timing->max_ns);
  return timing->calls ? timing->max_ns : 0;
}
