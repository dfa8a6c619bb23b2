// The COMMAND of a capture, held just before its exec until the capture is in place.
//
// With a private agent the command is this process's own child, and so has the caller's folder,
// environment, terminal and descriptors. Any other agent starts it, and relays its streams.
#pragma once

#include "lib/client.h"
#include "run/interrupts.h"

struct launch;

int launch_prepare(struct client *client, char *const *arguments, struct launch **prepared,
                   struct error *error);
// Kills a command that was never released. Accepts NULL.
void launch_free(struct launch *launch);
uint32_t launch_pid(const struct launch *launch);

// Lets the command run. On failure, launch_exit_status is 126 or 127, as in a shell.
int launch_release(struct launch *launch, struct error *error);

// For the caller's own client_poll: what to wait for, and the work that follows.
struct pollfd launch_pollfd(const struct launch *launch);
void launch_service(struct launch *launch, short revents);
bool launch_has_exited(const struct launch *launch);
// Whether it may have put something on the terminal, such as a prompt.
bool launch_has_written(struct launch *launch);

// Waits for the command, after passing on an interrupt that did not reach it, or after ending it
// with SIGTERM if `terminate` is set.
void launch_finish(struct launch *launch, const struct interrupts *interrupts, bool terminate);
// As a shell gives it, but 0 for a command that died of our own SIGTERM.
int launch_exit_status(const struct launch *launch);
