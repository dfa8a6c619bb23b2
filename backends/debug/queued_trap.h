// A stop can be reported ahead of a trap that came before it.
#pragma once

#include "base/macros.h"

// Whether a trap that the CPU raised is still queued for a stopped thread.
bool trap_is_queued(uint32_t tid);
