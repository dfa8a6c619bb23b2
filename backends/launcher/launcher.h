// The "launcher" service: runs a command on the agent's machine and relays its standard streams.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend launcher_backend;
