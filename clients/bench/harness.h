// Setting the stage for suites, and running them.
#pragma once

#include "bench/suite.h"

// The suite with this number, in the order of `sonde bench all`, or NULL past the last.
const struct bench_suite *bench_suite_at(size_t index);

// Completes a `bench` whose options are set: finds the programs and catches Ctrl-C.
int bench_open(struct bench *bench, struct error *error);
void bench_close(struct bench *bench);

int bench_run_suite(struct bench *bench, const struct bench_suite *suite, struct error *error);

// The built-in workload, which `sonde bench --work UNITS` runs. Returns an exit status.
int bench_work(uint64_t units);

enum {
  BENCH_FEW_WORDS = 20,
  BENCH_MOST_WORDS = 200,
};

// Its work, on so many words in each unit.
double bench_compute(uint64_t units, size_t word_count);
