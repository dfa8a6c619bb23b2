// The "probe" service: captures whose events are calls of the target's functions.
#pragma once

#include "sonde/backend.h"

struct source_type;

extern const struct sonde_backend probe_backend;

// Whether the kernel has only the perf events of uprobes, which need CAP_SYS_ADMIN.
bool probe_backend_needs_administration(void);
// Gives it the source that follows a target and copies its stacks.
void probe_backend_configure(const struct source_type *sampler);
