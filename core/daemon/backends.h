// The one place that knows the backends by name, and that builds the host they run on.
#pragma once

#include "daemon/options.h"
#include "session/registry.h"

int backends_register(struct registry *registry, const struct agent_options *options,
                      struct error *error);
