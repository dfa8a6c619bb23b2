// `perf record` attached to a process, followed by `perf script --no-inline`.
#pragma once

#include "bench/cost.h"
#include "bench/suite.h"

// The caller zeroes it and fills in the first part.
struct perf_run {
  uint32_t hz;
  unsigned copy_bytes; // of the stack, for DWARF mode; 0 is -g
  bool compresses;
  // Without the work on build ids and BPF that a profile read in place does not need, and with
  // rings that suit the rate.
  bool is_tuned;
  const char *build_id_folder; // in the scratch folder

  struct bench_process process;
  uint64_t ring_bytes, start_cpu_ns;
};

// Whether perf can record here. If not, a note says why. Returns 1, 0 or -EINTR.
int perf_probe(struct bench *bench, struct bench_table *table, struct error *error);

// Returns once perf is sampling.
int perf_attach(struct bench *bench, struct perf_run *run, pid_t pid, struct error *error);
// The recorder's CPU time includes `start_cpu_ns`.
int perf_finish(struct bench *bench, struct perf_run *run, struct cost *cost, struct error *error);
void perf_run_free(struct perf_run *run);

#define AUTO_PERF_RUN CLEANUP(perf_run_free)
