// The private agent of a server that was given none. Unlike that of other commands it listens on a
// socket, in a folder that only this user can enter, as every request makes its own connection.
#pragma once

#include "base/error.h"
#include <sys/types.h>

// Zeroed is none.
struct own_agent {
  char folder[96], address[128];
  pid_t pid;
  uint64_t started_ns;
};

// Returns once it listens.
int own_agent_start(struct own_agent *agent, struct error *error);
// Starts it again if it has ended. Call on SIGCHLD, and when the returned time has come.
uint64_t own_agent_tend(struct own_agent *agent);
void own_agent_stop(struct own_agent *agent);
