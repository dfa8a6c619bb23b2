// Getting hold of every thread of a process.
#pragma once

#include "backends/debug/debuggee.h"

// Starts over if the process was being let go.
void attach_begin(struct debuggee *debuggee, bool at_exec);
// Returns 0 once the phase is no longer DEBUGGEE_ATTACHING; otherwise as schedule_stop.
int attach_continue(struct debuggee *debuggee);
