// The limits of `sonde bench`.
#pragma once

enum {
  // Rounds of one run.
  LIMIT_BENCH_ROUNDS = 1000,
  // Sampling rates of one run.
  LIMIT_BENCH_RATES = 8,
  // The length of one measurement.
  LIMIT_BENCH_DURATION_S = 600,
  // The wait for a process to become ready, or to end after it was told to.
  LIMIT_BENCH_PATIENCE_MS = 60000,
};
