// How large a profile may grow, given the memory that this process can have: the least that its
// resource limits, its cgroups and the machine leave. That is measured once, on first need.
#pragma once

#include "base/macros.h"

// Limit: stack nodes, or sample rows, of a profile; less where memory is short. Past it: the rarest
// stacks are folded under `[rare stacks]`.
#define LIMIT_PROFILE_ROWS (4 * 1024 * 1024)
// Limit: an output, uncompressed; less where memory is short. Past it: the rarest stacks are folded
// under `[rare stacks]`.
#define LIMIT_PROFILE_FILE_BYTES (512 * MIB)

bool profile_rows_fit(size_t rows);
// For an output, which is built in memory.
bool profile_bytes_fit(uint64_t size);
