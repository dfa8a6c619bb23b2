#include "bench/harness.h"

extern const struct bench_suite sampling_suite, overhead_suite, method_suite, sample_suite,
    targets_suite, requests_suite, scaling_suite, modes_suite, perf_suite, trace_suite, gator_suite,
    debug_suite, jit_suite, recorder_suite, runtimes_suite, memory_suite, latency_suite,
    waits_suite, formats_suite, soak_suite;

static const struct bench_suite *const suites[] = {
    &sampling_suite, &targets_suite, &requests_suite, &scaling_suite,  &overhead_suite,
    &method_suite,   &sample_suite,  &modes_suite,    &perf_suite,     &trace_suite,
    &gator_suite,    &debug_suite,   &jit_suite,      &recorder_suite, &runtimes_suite,
    &memory_suite,   &latency_suite, &waits_suite,    &formats_suite,  &soak_suite,
};

const struct bench_suite *bench_suite_at(size_t index) {
  return index < ARRAY_SIZE(suites) ? suites[index] : NULL;
}
