// What one run of a profiler gave, and what it cost.
#pragma once

#include <stdint.h>

// The recorder is sonded or `perf record`; the client is `sonde record` or `perf script`.
struct cost {
  uint64_t samples, whole_samples, lost_samples;
  uint64_t sample_bytes;
  uint64_t recorder_cpu_ns, client_cpu_ns;
  uint64_t recorder_peak_bytes; // with its rings
  uint64_t client_peak_bytes;
  uint64_t longest_stall_ns;
};

// These are not finite when there is no sample.
static inline double cost_per_sample(const struct cost *cost, uint64_t amount) {
  return (double)amount / (double)cost->samples;
}

static inline double cost_whole_percent(const struct cost *cost) {
  return 100 * cost_per_sample(cost, cost->whole_samples);
}

static inline double cost_lost_percent(const struct cost *cost) {
  return 100 * (double)cost->lost_samples / (double)(cost->samples + cost->lost_samples);
}
