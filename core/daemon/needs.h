// Which capabilities the agent needs, given its backends, the rights that it grants, and how this
// machine is set up. A set has bit N for capability N.
#pragma once

#include "daemon/options.h"

#define NEEDS_EVERYTHING UINT64_MAX

uint64_t needs_of_backends(const struct agent_options *options);
// Whether file modes bar the agent, with its present effective capabilities, from a folder that it
// has to write.
bool needs_to_override_modes(const struct agent_options *options);
