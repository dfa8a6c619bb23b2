// A small process that outlives the agent. If the agent dies without detaching, it takes the
// breakpoints and watchpoints out of one debugged process.
#pragma once

#include "backends/debug/sites.h"

#define GUARDIAN_NAME "sonde-guardian"

// Returns a descriptor, or a negative errno. Once that is closed, the guardian undoes whatever the
// site table still lists, and exits.
int guardian_start(const struct sites *sites);
