// From many noisy differences, each between a run with a profiler and one without, to an estimate
// with a 95% confidence interval.
#pragma once

#include "base/macros.h"

struct bench_interval {
  double estimate;
  double margin; // on each side; infinite for a single difference
};

// Their mean, without the outliers that other programs cause. Sorts the values, of which there must
// be at least one.
struct bench_interval bench_interval_of(double *differences, size_t count);
// Whether it says something: the margin is within `resolution`, or within half of the estimate.
bool bench_interval_is_resolved(struct bench_interval interval, double resolution);

// Of the lesser of the two, so that noise is as large on one side as on the other.
double bench_change_percent(double with, double without);

void bench_sort(double *values, size_t count);
