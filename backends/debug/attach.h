// Getting hold of every thread of a process.
#pragma once

#include "backends/debug/debuggee.h"

// Limit: processes debugged at once. Past it: refused.
#define LIMIT_DEBUG_PROCESSES 64U

// Makes `call` a watcher of the process. If that fails, so does the call, and the result is NULL.
struct watcher *attach_begin(struct sonde_call *call, const sonde_DebugAttach *options);

// Returns 0 once the phase is no longer DEBUGGEE_ATTACHING; otherwise as schedule_stop.
int attach_continue(struct debuggee *debuggee);
