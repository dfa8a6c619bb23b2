// Which processes the agent may debug.
#pragma once

#include "base/error.h"

// Finds the process that has thread `id`, and refuses one that the agent cannot do without.
int eligibility_check(uint32_t id, uint32_t *pid, struct error *error);
