// A program that the tracer starts in order to debug it. Its input is empty, and its output goes to
// the session that launched it.
#pragma once

#include "backends/debug/watcher.h"

// Starts it, held before its exec. A NUL must follow each argument.
int launched_new(const sonde_DebugLaunch_arguments_t *packed, struct launched **made);
uint32_t launched_pid(const struct launched *launched);
// Gives it to the session that has attached to it. With NULL it exits, and is freed.
void launched_assign(struct launched *launched, struct watcher *watcher);
struct watcher *launched_watcher(const struct launched *launched);
// Whether its output is still being read, which can outlast the debugging.
bool launched_is_open(void);

// The rest do nothing for a process that was not launched.

// Lets it go on to its exec.
void launched_release(struct launched *launched);
// The session may have room for more output.
void launched_wake(struct launched *launched);
// Sends the last output, or says why the exec failed.
int launched_exited(struct debuggee *debuggee, struct error *error);
// Kills it, if this is the watcher that launched it.
void launched_abandon(const struct watcher *watcher);
// From then on its output is read and thrown away.
void launched_forget_watcher(const struct watcher *watcher);
// The debuggee has no more use for it.
void launched_orphan(struct launched *launched);
