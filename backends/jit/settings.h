// The agent's SONDE_JIT_* environment variables.
#pragma once

#include "backends/jit/channel.h"
#include "base/error.h"

int jit_settings_read(struct executor_settings *settings, struct error *error);
