// The "sampler" service: CPU and wall-clock profiles from perf events.
#pragma once

#include "profile/profile_sink.h"

extern const struct sonde_backend sampler_backend;
extern const struct profile_source sampler_source;
