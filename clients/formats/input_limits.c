#include "formats/input_limits.h"

#include <errno.h>

// Limit: rows in one table of a file that is read. Past it: refused.
#define LIMIT_INPUT_TABLE_ROWS 8000000U
// Limit: rows that any compressed file may hold. Past it: the next limit applies.
#define LIMIT_INPUT_FREE_ROWS (512 * 1024U)
// Limit: rows for each byte of a compressed file. Past it: the rarest stacks are folded; for other
// tables, refused.
#define LIMIT_INPUT_ROWS_PER_BYTE 16U

int input_check_rows(size_t rows, struct error *error) {
  if (rows <= LIMIT_INPUT_TABLE_ROWS)
    return 0;
  return ERROR(error, -E2BIG, "it has more than %u stacks, samples or names, which is the limit",
               LIMIT_INPUT_TABLE_ROWS);
}

int input_check_depth(size_t frames, struct error *error) {
  if (frames <= LIMIT_INPUT_STACK_FRAMES)
    return 0;
  return ERROR(error, -E2BIG, "a stack has more than %u frames, which is the limit",
               LIMIT_INPUT_STACK_FRAMES);
}

static bool is_out_of_proportion(size_t rows, uint64_t file_size) {
  return rows > LIMIT_INPUT_FREE_ROWS && rows / LIMIT_INPUT_ROWS_PER_BYTE > file_size;
}

int input_check_expansion(size_t rows, uint64_t file_size, struct error *error) {
  if (!is_out_of_proportion(rows, file_size))
    return input_check_rows(rows, error);
  return ERROR(error, -E2BIG,
               "it inflates to more than %u rows for each byte, which is the limit; if it is a "
               "real profile, gunzip it first",
               LIMIT_INPUT_ROWS_PER_BYTE);
}

int input_check_limits(const struct profile *profile, struct error *error) {
  if (profile_failed(profile))
    return ERROR(error, -ENOMEM, "out of memory");
  const struct profile_sample *sums = profile_sums(profile);
  if ((sums->count | sums->events) > INT64_MAX)
    return ERROR(error, -ERANGE, "the counts add up to more than 63 bits can hold");
  struct profile_sizes sizes = profile_sizes(profile);
  return input_check_rows(MAX(sizes.stacks, sizes.samples), error);
}

int input_bound(struct profile *profile, uint64_t file_size, struct error *error) {
  bool is_folded = is_out_of_proportion(profile_sizes(profile).stacks, file_size);
  if (is_folded)
    profile_fold(profile);
  is_folded |= profile_fold_if_full(profile);
  return input_check_limits(profile, error) ?: is_folded;
}

// Returns how many there are in all, or a negative errno.
static int64_t count_calls(const struct profile *profile, struct error *error) {
  uint32_t count = profile_sizes(profile).stacks;
  AUTO_FREE uint32_t *depths = calloc(count + 1, sizeof *depths);
  int64_t calls = depths ? 0 : ERROR(error, -ENOMEM, "out of memory");
  for (uint32_t i = 0; calls >= 0 && i < count; i++) {
    struct profile_stack stack = profile_stack(profile, i);
    size_t own = profile_location(profile, stack.location).line_count;
    size_t depth = own + (stack.caller == PROFILE_NONE ? 0 : depths[stack.caller]);
    depths[i] = (uint32_t)depth;
    calls = input_check_depth(depth, error) ?: calls + (int64_t)own;
  }
  return calls;
}

int input_bound_calls(struct profile *profile, uint64_t file_size, struct error *error) {
  for (;; profile_fold(profile)) {
    int64_t calls = input_check_limits(profile, error) ?: count_calls(profile, error);
    if (calls < 0 || !is_out_of_proportion((size_t)calls, file_size))
      return (int)MIN(calls, 0);
  }
}
