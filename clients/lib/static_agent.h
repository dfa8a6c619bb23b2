// The static agents that an installation carries for other machines, as sonded-ARCHITECTURE.
#pragma once

#include "base/buffer.h"
#include "base/error.h"

// `machine` is what `uname -sm` prints there. The file is taken from $SONDE_AGENT_DIR if that is
// set, and otherwise from next to this program, from ../lib/sonde or from the configured prefix.
int static_agent_read(const char *machine, struct buffer *agent, struct error *error);
