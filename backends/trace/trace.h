// The "trace" service: the kernel's trace events. See proto/trace.proto.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend trace_backend;
