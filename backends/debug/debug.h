// The "debug" service: stops, inspects and changes processes with ptrace.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend debug_backend;
