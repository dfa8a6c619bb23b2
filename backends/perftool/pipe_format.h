// Just enough of perf's piped data format to cut it between two records.
#pragma once

#include "base/macros.h"

// Given that a record ends at `whole` (or that it is 0), returns the end of the last record that is
// complete within `size` bytes.
size_t pipe_format_whole_size(const uint8_t *data, size_t size, size_t whole);
