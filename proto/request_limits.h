// What a request may ask for. Clients check it early, and the agent again.
#pragma once

#include "base/macros.h"

// Limit: a command's arguments, except with a private agent. Past it: refused.
#define LIMIT_COMMAND_BYTES 60000U
// Limit: ids in a target, or processes with its name. Past it: refused; use a cgroup.
#define LIMIT_TARGET_IDS 1024U
// Limit: CPUs. Past it: refused.
#define LIMIT_CPUS 4096U
// Limit: the copy of a stack. Past it: it is marked `[truncated]`.
#define LIMIT_STACK_COPY_BYTES 65528U
// Limit: a capture's sample rings. Past it: rings shrink, down to 256 KiB each.
#define LIMIT_CAPTURE_RING_BYTES (128 * MIB)
// Limit: recorders, stopped ones included. Past it: refused.
#define LIMIT_RECORDERS 16U
