// Every thread's stack now, as a capture with one sample of each. A thread is stopped only if
// looking at it does not give its whole stack.
#pragma once

#include "profile/source.h"
#include "proto/debug.pb.h"
#include "sonde/backend.h"

// The source that shows deep and interpreted stacks of running threads, if it can be opened.
void stacks_use_sampler(const struct source_type *type);

// Completes the call, now or later.
void stacks_start(const struct sonde_host *host, struct sonde_call *call,
                  const sonde_DebugStacks *asked);
