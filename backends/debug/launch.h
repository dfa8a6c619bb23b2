// A program that the agent starts in order to debug it. Its input is empty, and its output goes to
// the session that launched it.
#pragma once

#include "backends/debug/watcher.h"

void launch_handle(struct sonde_call *call, const void *message);
void launched_free_all(void);

// The rest do nothing for a process that was not launched.

// Lets it go on to its exec.
void launched_release(struct launched *launched);
// The session may have room for more output.
void launched_wake(struct launched *launched);
// Sends the last output, or says why the exec failed.
void launched_exited(struct debuggee *debuggee);
// Kills it, if this is the watcher that launched it.
void launched_abandon(const struct watcher *watcher);
// From then on its output is read and thrown away.
void launched_forget_watcher(const struct watcher *watcher);
// The debuggee has no more use for it.
void launched_orphan(struct launched *launched);
