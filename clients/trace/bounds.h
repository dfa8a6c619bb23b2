// The limits of the client's side of a trace.
#pragma once

#include "base/macros.h"

#define LIMIT_TRACE_MERGE_BYTES (256 * MIB) // pages held to put the CPUs' events in order
#define LIMIT_TRACE_THREADS (1024 * KIB)    // whose names are kept
#define LIMIT_TRACE_HEADER_BYTES (64 * MIB) // formats and strings, ahead of the pages
#define LIMIT_TRACE_OUTPUTS 8U              // of one capture
