// Folded stacks: one line of `thread;root;...;leaf COUNT` for each call path.
#pragma once

#include "base/buffer.h"
#include "formats/input_stream.h"
#include "profile/call_tree.h"

// With `old`, each line ends in two counts: the old one, then the new.
int folded_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                 struct error *error);

// Adds the lines to `profile`. The stream's window holds the first of them.
int folded_read(struct profile *profile, struct input_stream *stream, struct error *error);
