// The start of a trace stream from an imaginary 64-bit kernel.
#pragma once

#include "base/buffer.h"

enum example_event {
  EXAMPLE_MIXED = 1, // one field of each kind
  EXAMPLE_SWITCH,
  EXAMPLE_WAKING,
  EXAMPLE_NEW_TASK,
  EXAMPLE_RENAME, // as on kernels that leave the pid out
};

// Appends the page header and the formats.
void example_preamble(struct buffer *stream);
