// Giving up the capabilities that the agent does not need, for good: neither it nor a program that
// it executes can have them again.
#pragma once

#include "daemon/options.h"

// Comes before the backends start, as they may start children. Spares, for this process alone, what
// opening the listeners takes.
int capabilities_drop(const struct agent_options *options, struct error *error);
// Gives up that too.
int capabilities_finish_dropping(struct error *error);
