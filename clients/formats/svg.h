// The flame graph as a picture with no script.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

// With `old`, a frame's width is the mean of its two shares, so code on either side is seen, and
// its colour is the change.
int svg_write(const struct profile *profile, const struct profile *old, struct buffer *out,
              struct error *error);
