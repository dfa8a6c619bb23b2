// The "sampler" service: CPU and wall-clock profiles from perf events.
#pragma once

#include "profile/profile_sink.h"

extern const struct sonde_backend sampler_backend;
// Copies the stacks of probes; see profile/probe_hooks.h.
extern const struct source_type *const sampler_for_probes;
extern const struct profile_source sampler_source;
