// The "perftool" service: runs the machine's own perf as a confined child of the agent.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend perftool_backend;
