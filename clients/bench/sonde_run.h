// sonde attached to a process: as a user runs it, or with the benchmark as the client.
#pragma once

#include "bench/cost.h"
#include "bench/suite.h"
#include "proto/profile.pb.h"

// `sonde record` to folded stacks. The caller zeroes it and fills in the first part.
struct sonde_run {
  const char *address; // NULL for a private agent, whose CPU time then counts as the client's too
  uint32_t hz;
  double seconds; // 0 to go on until the target exits
  bool skips_inlined;
  const char *source; // NULL for the default
  unsigned number;    // tells apart runs that overlap

  struct bench_process process;
};

// Returns once sonde is sampling.
int sonde_attach(struct bench *bench, struct sonde_run *run, pid_t pid, struct error *error);
// Waits for its end. The recorder's figures are the agent's own account of the capture.
int sonde_finish(struct bench *bench, struct sonde_run *run, struct cost *cost,
                 struct error *error);
void sonde_run_free(struct sonde_run *run);

#define AUTO_SONDE_RUN CLEANUP(sonde_run_free)

// Fills the cache of kernel symbols, as any earlier capture since the boot would have.
int sonde_warm_cache(struct bench *bench, struct error *error);

// Reads a capture of `target`, which is released once it is being sampled. `whole` is all of it,
// and `steady` has the samples and the bytes on the wire of its second half.
int sonde_watch(struct bench *bench, struct bench_agent *agent, struct bench_process *target,
                sonde_ProfileRequest request, struct cost *whole, struct cost *steady,
                struct error *error);
