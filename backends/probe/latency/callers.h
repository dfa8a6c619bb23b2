// Probes in a function's callers, which see it return however it leaves. On x86-64 they also cost
// far less than those of its return instructions, which the kernel must step.
#pragma once

#include "backends/probe/latency/state.h"

// The program has met a return address for the first time.
void latency_learn_caller(struct latency *latency, const struct probe_note *note,
                          const struct sample_header *header);
// After a pass over the ring: probes the callers of busy functions, and takes out the probes of
// return instructions that no call then needs.
void latency_move_returns(struct latency *latency);
