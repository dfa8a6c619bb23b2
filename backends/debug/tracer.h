// The child of the agent that debugs one process. Everything in this folder runs there, except
// debug.c, relay.c and stacks.c.
#pragma once

#include "helper/tracer_link.h"

extern const struct tracer_program debug_tracer;
