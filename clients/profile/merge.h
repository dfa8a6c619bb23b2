// Several profiles as one.
#pragma once

#include "base/error.h"
#include "profile/profile.h"

// Fails unless the two measure the same thing, as far as they say. `verb` is for the message.
int profile_check_kinds(const struct profile *a, const struct profile *b, const char *verb,
                        struct error *error);

// Leaves the sum in `*all`, which is made of `count` profiles so far, and a profile to free in
// `*next`. Samples keep their times if that is wanted, and both profiles have them.
int profile_merge(struct profile **all, struct profile **next, size_t count, bool keeps_times,
                  struct error *error);
