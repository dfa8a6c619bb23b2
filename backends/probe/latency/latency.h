// The mode that times each call of some functions. The client chooses them in each file.
#pragma once

#include "proto/probe.pb.h"
#include "sonde/backend.h"

// Each completes its call.
void latency_start(const struct sonde_host *host, struct sonde_call *call,
                   const sonde_LatencyRequest *request);
void latency_add_functions(const struct sonde_host *host, struct sonde_call *call,
                           const sonde_LatencyFunctions *request);
