// What each wait status of a traced thread means, and the telling of it.
#pragma once

#include "backends/debug/invocation.h"

// A reaper_handler, whose context is the debuggee.
void stops_handle_status(void *context, uint32_t tid, int status);

// Sends the stops that sessions have yet to hear of. Returns 0 or -EAGAIN.
int stops_report(struct debuggee *debuggee);
uint64_t stops_count(void);
