#include "bridges/http/window.h"

#include "base/clock.h"
#include "base/cursor.h"
#include "formats/pprof.h"
#include "profile/copier.h"
#include <errno.h>

// Limit: distinct stacks of one request. Past it: the window is sent in parts.
#define LIMIT_PUSH_PART_ROWS 12000U
// Limit: one request's profile, uncompressed. Past it: the window is sent in parts.
#define LIMIT_PUSH_PART_BYTES (1 * MIB)

static int compare_times(const void *left, const void *right, void *profile) {
  uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
  uint32_t a_slot = profile_sample(profile, a)->slot, b_slot = profile_sample(profile, b)->slot;
  return a_slot != b_slot ? (a_slot > b_slot) - (a_slot < b_slot) : (a > b) - (a < b);
}

int window_open(struct window *window, struct profile **profile) {
  uint32_t count = profile_failed(*profile) ? 0 : profile_sizes(*profile).samples;
  *window = (struct window){*profile, count ? calloc(count, sizeof *window->order) : NULL, count};
  *profile = NULL;
  if (!window->order) {
    window_close(window);
    return -ENOMEM;
  }
  for (uint32_t i = 0; i < count; i++)
    window->order[i] = i;
  qsort_r(window->order, count, sizeof *window->order, compare_times, window->profile);
  return 0;
}

void window_close(struct window *window) {
  free(window->order);
  profile_free(window->profile);
  *window = (struct window){0};
}

static int write_rows(const struct window *window, uint32_t first, bool has_few_series,
                      struct buffer *out, struct part *part, struct error *error) {
  AUTO_PROFILE struct profile *profile = profile_new();
  if (!profile)
    return ERROR(error, -ENOMEM, "out of memory");
  // The server keeps only one of two profiles of a series that begin in the same millisecond.
  struct profile_info info = *profile_info(window->profile);
  uint64_t row_ns = MAX(info.duration_ns, NS_PER_S) / window->count;
  info.slot_ns = 0;
  info.start_unix_ns += first * row_ns;
  if (part->rows < window->count)
    info.duration_ns = part->rows * row_ns;
  profile_set_info(profile, &info);

  AUTO_PROFILE_COPIER struct profile_copier copier;
  profile_copier_init(&copier, window->profile, profile);
  for (uint32_t i = first; i < first + part->rows; i++) {
    struct profile_sample row = *profile_sample(window->profile, window->order[i]);
    row.slot = 0;
    // The server has no use for labels that are numbers, but counts the rows that they keep apart.
    struct profile_thread thread = *profile_thread(window->profile, row.thread);
    thread.pid = thread.tid = 0;
    profile_copy_sample(&copier, &row, has_few_series ? &(struct profile_thread){""} : &thread);
  }
  buffer_clear(out);
  int result = profile_failed(profile) ? 0 : pprof_write(profile, NULL, out, error);
  if (result < 0)
    return result;
  if (profile_failed(profile) || out->failed)
    return ERROR(error, -ENOMEM, "out of memory");
  // A gzip stream ends with the size of what it holds.
  struct cursor trailer = cursor_make(out->data + out->size - sizeof(uint32_t), sizeof(uint32_t));
  part->bytes = cursor_u32(&trailer);
  part->samples = profile_total(profile);
  part->stacks = profile_sizes(profile).samples;
  return 0;
}

int window_write_part(const struct window *window, uint32_t first, const struct part_limits *limits,
                      struct buffer *out, struct part *part, struct error *error) {
  part->rows = MIN(limits->rows, window->count - first);
  for (;;) {
    int result = write_rows(window, first, limits->has_few_series, out, part, error);
    double excess = MAX((double)part->bytes / LIMIT_PUSH_PART_BYTES,
                        (double)part->stacks / LIMIT_PUSH_PART_ROWS);
    if (result < 0 || excess <= 1 || part->rows == 1 || limits->is_exact)
      return result;
    part->rows = MAX((uint32_t)(part->rows / excess * 7 / 8), 1U);
  }
}
