// The "probe" service: captures whose events are calls of the target's functions.
#pragma once

#include "sonde/backend.h"

struct source_type;

extern const struct sonde_backend probe_backend;

// Gives it the source that follows a target and copies its stacks.
void probe_backend_configure(const struct source_type *sampler);
