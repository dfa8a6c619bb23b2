// The "interrupter" service: profiles taken by stopping threads, where perf events are denied.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend interrupter_backend;
