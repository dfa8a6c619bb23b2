// Reading a saved profile, whose format is told by its content.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

// "-" is standard input. `value` names the pprof sample type to count, or is NULL for the usual.
int profile_read(const char *path, const char *value, struct profile **profile,
                 struct error *error);
// The same for bytes in memory, which it uses as scratch space.
int profile_parse(struct buffer *data, const char *value, struct profile **profile,
                  struct error *error);

// For the readers: fails once the profile is too large or out of memory.
int input_check_limits(const struct profile *profile, struct error *error);
int input_check_rows(size_t rows, struct error *error);

#define INPUT_IS_A_COMPARISON "this is a comparison; give one of the profiles it was made from"
