// The limits of supervised perf.
#pragma once

#include "base/macros.h"

#define LIMIT_PERF_RUNS 8U                   // of both forms, at once
#define LIMIT_PERF_HELD_BYTES (64 * MIB)     // output of one run that the agent holds
#define LIMIT_PERF_COMPLAINT_BYTES (4 * KIB) // of perf's standard error that is kept
#define LIMIT_PERF_ATTACH_MS 60000U          // for perf to attach
#define LIMIT_PERF_GRACE_MS 30000U           // from SIGINT to SIGKILL
#define LIMIT_PERF_MEMORY_MIB 4096U          // perf's heap
