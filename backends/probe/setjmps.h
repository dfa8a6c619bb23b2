// Finds calls of setjmp in x86-64 code. A longjmp comes back after one, and leaves the return
// addresses of the calls that it skips in place.
#pragma once

#include "backends/probe/reach.h"

// Of a function that has been walked.
bool part_calls_setjmp(struct code_file *file, const struct code_part *part);
