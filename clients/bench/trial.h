// Measures the time that a profiler takes from its target. The target does the same few
// milliseconds of work hundreds of times, with the profiler's events on and off in turn, so that
// changes in the machine's speed reach both alike.
#pragma once

#include "bench/servers.h"

enum trial_profiler {
  TRIAL_NOTHING,
  TRIAL_PLANTED, // no profiler, and a known share of more work in place of its cost
  TRIAL_KERNEL,
  TRIAL_SONDE,
  TRIAL_PERF,
};

struct trial_settings {
  const struct bench_server *server;
  enum trial_profiler profiler;
  uint32_t hz;
  double seconds;
  double wanted_margin; // unless 0, it goes on for longer until its interval is this narrow
  double planted_percent;
  const char *source;    // sonde's --source; NULL for its default
  const char *agent;     // as bench_agent.program
  bool is_beside_kernel; // the turns without the profiler have the kernel's bare samples
  unsigned copy_bytes;   // as in struct perf_run
  bool compresses;
};

// One difference for each pair of turns: microseconds a sample for a spinner, and otherwise from
// bench_change_percent.
struct trial {
  double *differences;
  size_t count, capacity;
  double agent_us; // sonde's CPU time for each sample
};

extern const struct bench_measure bench_slowdown;

// -ECHILD if the server or the profiler would not run.
int trial_run(struct bench *bench, const struct trial_settings *settings, struct trial *trial,
              struct error *error);
void trial_free(struct trial *trial);

#define AUTO_TRIAL CLEANUP(trial_free)
