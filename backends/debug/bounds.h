// The limits of the debug service.
#pragma once

#include "base/macros.h"

#define LIMIT_DEBUG_PROCESSES 64U           // debugged at once
#define LIMIT_DEBUG_WATCHERS 32U            // sessions attached to one process
#define LIMIT_DEBUG_BREAKPOINTS 256U        // in one process, over all sessions
#define LIMIT_DEBUG_SITES 512U              // addresses of those, of steps and of removed ones
#define LIMIT_DEBUG_BACKLOG_BYTES (1 * MIB) // events that wait for one slow session
#define LIMIT_DEBUG_STACK_BYTES (8 * MIB)   // read to unwind one thread
#define LIMIT_DEBUG_SEIZE_US 2000U          // one wait for a thread that is inside an exec
#define LIMIT_DEBUG_BLOCKED_MS 200U         // before a thread in an unbreakable wait counts as held
#define LIMIT_DEBUG_STOP_MS 5000U           // before any thread that was told to stop does
#define LIMIT_DEBUG_SHARE_MS 2000U          // for a capture to let go of a thread
#define LIMIT_DEBUG_ATTACH_MS 10000U        // to get hold of every thread
