// Folded stacks: one line of `thread;root;...;leaf COUNT` for each call path.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/call_tree.h"

// With `old`, each line ends in two counts: the old one, then the new.
int folded_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                 struct error *error);

// Adds the lines of `text` to `profile`. The text is cut up in place.
int folded_read(struct profile *profile, char *text, struct error *error);
