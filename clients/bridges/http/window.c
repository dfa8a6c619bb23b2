#include "bridges/http/window.h"

#include "base/clock.h"
#include "base/cursor.h"
#include "formats/pprof.h"
#include "profile/copier.h"
#include <errno.h>

int window_open(struct window *window, struct profile **profile) {
  *window = (struct window){*profile};
  *profile = NULL;
  if (!profile_failed(window->profile) &&
      sample_totals_build(&window->totals, window->profile) == 0)
    return 0;
  window_close(window);
  return -ENOMEM;
}

void window_close(struct window *window) {
  sample_totals_free(&window->totals);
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
  uint64_t row_ns = MAX(info.duration_ns, NS_PER_S) / window->totals.count;
  info.start_unix_ns += first * row_ns;
  if (part->rows < window->totals.count)
    info.duration_ns = part->rows * row_ns;
  profile_set_info(profile, &info);

  AUTO_PROFILE_COPIER struct profile_copier copier;
  profile_copier_init(&copier, window->profile, profile);
  for (uint32_t i = first; i < first + part->rows; i++) {
    const struct profile_sample *row = &window->totals.rows[i];
    // The server has no use for labels that are numbers, but counts the rows that they keep apart.
    struct profile_thread thread = *profile_thread(window->profile, row->thread);
    thread.pid = thread.tid = 0;
    profile_copy_sample(&copier, row, has_few_series ? &(struct profile_thread){""} : &thread);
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
  return 0;
}

int window_write_part(const struct window *window, uint32_t first, const struct part_limits *limits,
                      struct buffer *out, struct part *part, struct error *error) {
  part->rows = MIN(limits->rows, window->totals.count - first);
  for (;;) {
    int result = write_rows(window, first, limits->has_few_series, out, part, error);
    if (result < 0 || part->bytes <= limits->bytes || part->rows == 1)
      return result;
    part->rows = (uint32_t)MAX((uint64_t)part->rows * limits->bytes / part->bytes * 7 / 8, 1U);
  }
}
