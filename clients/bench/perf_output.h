// Counting what perf has written.
#pragma once

#include "bench/cost.h"
#include <stdio.h>

// From the text of `perf script --show-lost-events`: samples, whole stacks and losses. A stack is
// whole if it holds a frame with which processes or threads start.
void perf_count_script(FILE *text, struct cost *cost);

// From a perf.data file: the bytes of its samples, compressed or not, and the losses that perf
// counted at the end, if those are more.
void perf_count_data(FILE *data, struct cost *cost);
