// Memory mode: follows a target's allocations to their frees.
#pragma once

#include "proto/probe.pb.h"
#include "sonde/backend.h"

// The handler of PROBE_METHOD_HEAP.
void heap_start(const struct sonde_host *host, struct sonde_call *call,
                const sonde_HeapRequest *request);
