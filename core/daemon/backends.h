// The one place that knows the backends by name, and that builds the host they run on.
#pragma once

#include "daemon/options.h"
#include "session/registry.h"

// Limit: for clients to finish at a shutdown. Past it: their sessions are dropped.
#define LIMIT_SHUTDOWN_MS 5000U

int backends_register(struct registry *registry, const struct agent_options *options,
                      struct error *error);

// Some backends work for no session. They begin to finish here, and the loop must run until they
// have.
void backends_shut_down(void);
bool backends_are_busy(void);
