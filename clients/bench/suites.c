#include "bench/harness.h"

#define WEAK __attribute__((weak))
extern const struct bench_suite sampling_suite, targets_suite, requests_suite, scaling_suite;
extern const struct bench_suite modes_suite WEAK, perf_suite WEAK, trace_suite WEAK,
    gator_suite WEAK, debug_suite WEAK, jit_suite WEAK;

static const struct bench_suite *const suites[] = {
    &sampling_suite, &targets_suite, &requests_suite, &scaling_suite, &modes_suite,
    &perf_suite,     &trace_suite,   &gator_suite,    &debug_suite,   &jit_suite,
};

const struct bench_suite *bench_suite_at(size_t index) {
  for (size_t i = 0; i < ARRAY_SIZE(suites); i++)
    if (suites[i] && index-- == 0)
      return suites[i];
  return NULL;
}
