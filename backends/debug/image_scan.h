// Reads the mappings of a debugged process, and loads and unloads its images.
#pragma once

#include "backends/debug/images.h"

// If `is_stale` is set, reads the mappings and tells the sessions what has changed. Returns 0 or
// -EAGAIN.
int images_update(struct debuggee *debuggee);
// Unloads them all.
void images_clear(struct debuggee *debuggee);
