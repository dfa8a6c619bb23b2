// What keeps a reader's memory in proportion to its file.
#pragma once

#include "base/error.h"
#include "profile/profile.h"

// Limit: frames in one stack of a file that is read. Past it: refused.
#define LIMIT_INPUT_STACK_FRAMES (256 * 1024U)
// Limit: one line, message or block of a file that is read. Past it: refused.
#define LIMIT_INPUT_PIECE_BYTES (32 * MIB)

#define INPUT_IS_A_COMPARISON "this is a comparison; give one of the profiles it was made from"

// Fails once the profile is too large or out of memory.
int input_check_limits(const struct profile *profile, struct error *error);
int input_check_rows(size_t rows, struct error *error);
int input_check_depth(size_t frames, struct error *error);
// Fails if a file of this size, compressed, can only hold so many rows by repeating itself.
int input_check_expansion(size_t rows, uint64_t file_size, struct error *error);

// Between samples: folds a profile that is too large for the memory, or for a file of this size.
// Returns 1 if it did, which renumbers the stacks; otherwise as input_check_limits.
int input_bound(struct profile *profile, uint64_t file_size, struct error *error);
// After the last sample: the same, counting the inlined calls that its frames expand to.
int input_bound_calls(struct profile *profile, uint64_t file_size, struct error *error);
