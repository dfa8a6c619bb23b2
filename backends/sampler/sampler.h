// The "sampler" service: CPU profiles from perf events.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend sampler_backend;
