// The "sampler" service: CPU and wall-clock profiles from perf events.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend sampler_backend;
