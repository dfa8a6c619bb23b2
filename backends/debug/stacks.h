// Every thread's stack now, as a capture with one sample of each. A thread is stopped only if
// looking at it does not give its whole stack.
#pragma once

#include "sonde/backend.h"

// Completes the call, now or later. `id` is any thread of the process.
void stacks_start(const struct sonde_host *host, struct sonde_call *call, uint32_t id);
