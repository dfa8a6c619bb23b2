// The limits of the agent's configuration.
#pragma once

#include "base/macros.h"

// == The configuration file
#define LIMIT_CONFIG_BYTES (256 * KIB) // the whole file
#define LIMIT_CONFIG_PROBLEMS 100U     // that are shown; the rest are counted
