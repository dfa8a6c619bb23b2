#include "profile/sample_totals.h"

#include "base/array.h"
#include <errno.h>

void sample_totals_free(struct sample_totals *totals) {
  free(totals->rows);
  free(totals->row_of);
  *totals = (struct sample_totals){0};
}

static bool has_slots(const struct profile *profile) {
  for (uint32_t i = 0, count = profile_sizes(profile).samples; i < count; i++)
    if (profile_sample(profile, i)->slot)
      return true;
  return false;
}

int sample_totals_build(struct sample_totals *totals, const struct profile *profile) {
  uint32_t samples = profile_sizes(profile).samples;
  *totals = (struct sample_totals){.row_of = calloc(samples + 1, sizeof *totals->row_of)};
  if (!totals->row_of)
    return -ENOMEM;
  CLEANUP(interner_free) struct interner keys = {0};
  bool may_repeat = has_slots(profile);
  size_t capacity = 0;
  for (uint32_t i = 0; i < samples; i++) {
    const struct profile_sample *sample = profile_sample(profile, i);
    uint64_t key[] = {(uint64_t)sample->thread << 32 | sample->stack, (uintptr_t)sample->state};
    uint32_t row = i;
    if ((may_repeat && interner_add(&keys, key, sizeof key, &row) < 0) ||
        ARRAY_RESERVE(totals->rows, capacity, (size_t)row + 1) < 0)
      return -ENOMEM;
    totals->row_of[i] = row;
    if (row < totals->count) {
      profile_sample_add_values(&totals->rows[row], sample);
    } else {
      totals->rows[totals->count++] = *sample;
      totals->rows[row].slot = 0;
    }
  }
  return 0;
}
