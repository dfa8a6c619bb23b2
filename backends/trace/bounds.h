// The limits of the trace service.
#pragma once

#include "base/macros.h"

#define LIMIT_TRACE_BUFFER_MIN_BYTES (8 * KIB) // the kernel's buffer for one CPU: two pages
#define LIMIT_TRACE_BUFFER_BYTES (1024 * MIB)  // the kernel's buffers of one capture, over all CPUs
#define LIMIT_TRACE_FILE_BYTES (16 * MIB)      // one text file of tracefs or of a cgroup
#define LIMIT_TRACE_CGROUP_LEVELS 64U          // below the cgroup that is the target
