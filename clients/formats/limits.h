// Limits on the profiles that are read and written.
#pragma once

#include "base/macros.h"

// A longer name or path is cut, and ends in "...".
#define LIMIT_PROFILE_TEXT_BYTES (16 * KIB)
// One profile file, read or written, before compression.
#define LIMIT_PROFILE_FILE_BYTES (512 * MIB)
// Rows in any one table of a profile that is read: its strings, functions, stacks and so on.
#define LIMIT_INPUT_TABLE_ROWS 8000000U
// The text that a pprof file's rows refer to, counting each use.
#define LIMIT_PPROF_TEXT_USE_BYTES (512 * MIB)
// The kinds of value in one pprof file.
#define LIMIT_PPROF_SAMPLE_TYPES 64
// The JSON values in a page that is read, where an array or an object counts as several.
#define LIMIT_PAGE_VALUES 16000000U
// Distinct call paths, with inlined frames expanded.
#define LIMIT_CALL_TREE_NODES 16000000U
// The work of merging one profile's call paths: a frame, or 16 bytes of a name, is one step.
#define LIMIT_CALL_TREE_STEPS 400000000U
// Symbolic links followed from an output's path, as in the kernel.
#define LIMIT_OUTPUT_SYMLINKS 40
