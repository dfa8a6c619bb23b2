// Which threads of a debugged process run. These return 0 when they are done, -EAGAIN to be
// repeated in a later turn, or -EINPROGRESS while they wait for a thread to stop.
#pragma once

#include "backends/debug/invocation.h"

enum {
  // How soon to repeat these while a thread has yet to stop, or has a step flag.
  SCHEDULE_POLL_MS = 10
};

bool schedule_has_step_flag(const struct debuggee *debuggee);
// Stops the threads that must not run, and detaches those that are to go.
int schedule_stop(struct debuggee *debuggee);
// If no thread runs or is about to, takes the traps out of the code.
void schedule_rest(struct debuggee *debuggee);
// Sets the other threads going, after taking each past the breakpoint that it is on.
int schedule_resume(struct debuggee *debuggee);
