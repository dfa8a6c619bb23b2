// Limits on the profiles that are read and written.
#pragma once

#include "base/macros.h"

// A longer name or path is cut, and ends in "...".
#define LIMIT_PROFILE_TEXT_BYTES (16 * KIB)
// Distinct call paths, with inlined frames expanded.
#define LIMIT_CALL_TREE_NODES 16000000U
// The size of one folded output.
#define LIMIT_FOLDED_OUTPUT_BYTES (1024 * MIB)
// Symbolic links followed from an output's path, as in the kernel.
#define LIMIT_OUTPUT_SYMLINKS 40
