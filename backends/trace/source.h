// The agent's side of a trace: the target, and the per-CPU pages on their way to the pump.
#pragma once

#include "proto/trace.pb.h"
#include "sonde/backend.h"

// Each completes the call, now or later.
void trace_source_start(const struct sonde_host *host, struct sonde_call *call,
                        const sonde_TraceRequest *request);
void trace_source_list(const struct sonde_host *host, struct sonde_call *call,
                       const sonde_TraceListRequest *request);
