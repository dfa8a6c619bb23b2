// StartProfiling and StopProfiling: the sampler, on a debugged process and the same connection.
#pragma once

#include "debug/debugger.h"

struct debug_profiling;

// `hz` may be 0 for the default. Failures are explained in the debugger's error.
int debug_profiling_start(struct debugger *debugger, uint32_t hz, struct debug_profiling **started);
// Ends the capture and prints its hottest functions. `path` may be NULL, or names the output.
// If that cannot be written, the capture is kept.
int debug_profiling_stop(struct debugger *debugger, struct debug_profiling **profiling,
                         const char *path);
// Accepts NULL.
void debug_profiling_free(struct debug_profiling *profiling);
