// What a service manager hands to the agent, and what the agent tells it: sockets that already
// listen (LISTEN_FDS), a state folder, and notes of readiness (NOTIFY_SOCKET).
#pragma once

#include "base/error.h"
#include <limits.h>

enum {
  HANDOVER_FIRST_FD = 3
};

struct handover {
  size_t socket_count;         // from HANDOVER_FIRST_FD up
  char state_folder[PATH_MAX]; // "" for none
};

// Takes the manager's variables out of the environment, so that no child sees them. Must run before
// any descriptor is opened.
int systemd_take_handover(struct handover *handover, struct error *error);

// Sends a line such as "READY=1" if a manager asked for them. Never waits: while the manager's
// queue is full, the loop tries again.
void systemd_notify(const char *state);
// Gives up on what is still unsent.
void systemd_notify_close(void);
