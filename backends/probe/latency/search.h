// Has a helper find sites in a file, and adds them to it.
#pragma once

#include "backends/probe/latency/sites.h"
#include "backends/probe/latency/state.h"

// `asker` is NULL for callers, and is otherwise completed unless the result is -ENOBUFS.
int latency_search(struct probe_file *file, struct sonde_call *asker,
                   struct sites_request *request);
void latency_cancel_searches(struct latency *latency);
uint64_t latency_caller_key(const struct probe_file *file, uint64_t return_offset, uint64_t number);
