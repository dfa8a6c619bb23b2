// Why an executor ended, in words.
#pragma once

#include "proto/jit.pb.h"

// Sets the reason and message from `end`'s code and signal. `last_words` are the executor's own.
void jit_ending_explain(sonde_JitEnd *end, const sonde_JitLimits *limits, const char *last_words);
// The negative errno for the requests that it cut short.
int jit_ending_error(const sonde_JitEnd *end);
