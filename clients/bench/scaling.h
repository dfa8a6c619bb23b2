// The part of the scaling suite that the targets suite shows too.
#pragma once

#include "bench/suite.h"

// Records the CPU time of one capture of a process, that of ten at once, and their ratio.
int scaling_compare_captures(struct bench *bench, struct bench_table *table, struct error *error);
