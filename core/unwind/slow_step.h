// Every step that the walk's fast loop leaves out: full rows, deduced rules, and guesses.
#pragma once

#include "unwind/attempt.h"

// Leaves the walk's last frame, which is in `region` and has `rule`. Returns whether the walk goes
// on.
bool step_slowly(struct walk *walk, const struct unwind_region *region, struct compact_rule rule);
