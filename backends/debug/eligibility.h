// Which processes the agent may debug.
#pragma once

#include "base/error.h"

// Finds the process that has thread `id`.
int eligibility_find_process(uint32_t id, uint32_t *pid, struct error *error);
// Refuses one that the agent cannot do without.
int eligibility_check(uint32_t pid, struct error *error);

// These explain a failure, `result`, and return it.
int eligibility_refuse_unreadable(uint32_t pid, int result, struct error *error);
int eligibility_refuse_forbidden(uint32_t pid, int result, struct error *error);
