#include "formats/page_slots.h"

#include "formats/input_limits.h"

static void take_out(const struct profile_sample *cell, struct profile_sample *left) {
  left->count -= cell->count;
  left->time_ns -= cell->time_ns;
  left->events -= cell->events;
}

struct place {
  uint32_t row, slot, sample;
};

static int compare_places(const void *left, const void *right) {
  const struct place *a = left, *b = right;
  if (a->row != b->row)
    return a->row < b->row ? -1 : 1;
  return (a->slot > b->slot) - (a->slot < b->slot);
}

// How many of the profile's slots become one.
static uint64_t merge_factor(const struct profile *profile) {
  const struct profile_info *info = profile_info(profile);
  uint64_t last = info->duration_ns ? (info->duration_ns - 1) / info->slot_ns : 0;
  for (uint32_t i = 0, count = profile_sizes(profile).samples; i < count; i++)
    last = MAX(last, (uint64_t)profile_sample(profile, i)->slot);
  static const unsigned steps[] = {1, 2, 5};
  for (uint64_t power = 1;; power *= 10)
    for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
      if (last / (steps[i] * power) < LIMIT_PAGE_SLOTS)
        return steps[i] * power;
}

static void put_cell(struct buffer *text, uint64_t gap, struct profile_sample cell,
                     struct profile_sample *left, struct page_rates *rates) {
  // A row whose sum stopped at UINT64_MAX is less than its cells.
  cell.count = MIN(cell.count, left->count);
  cell.time_ns = MIN(cell.time_ns, left->time_ns);
  cell.events = MIN(cell.events, left->events);
  page_put_values(text, gap, &cell, rates);
  take_out(&cell, left);
}

// The places from `at` to `end` are those of one row, by slot.
static void put_row(struct buffer *text, const struct profile *profile, const struct place *at,
                    const struct place *end, struct profile_sample left, struct page_rates *rates) {
  uint64_t earlier_cells = 0, next_slot = 0;
  for (const struct place *place = at + 1; place < end; place++)
    earlier_cells += place->slot != place[-1].slot;
  page_put_digits(text, earlier_cells);
  for (; earlier_cells > 0; earlier_cells--) {
    struct profile_sample cell = {.slot = at->slot};
    for (; at->slot == cell.slot; at++)
      profile_sample_add_values(&cell, profile_sample(profile, at->sample));
    put_cell(text, cell.slot - next_slot, cell, &left, rates);
    next_slot = cell.slot + 1;
  }
  page_put_digits(text, at->slot - next_slot);
}

uint64_t page_slots_encode(const struct profile *profile, const struct sample_totals *totals,
                           struct buffer *text) {
  uint32_t count = profile_sizes(profile).samples;
  AUTO_FREE struct place *places = calloc(count + 1, sizeof *places);
  if (!places) {
    text->failed = true;
    return 0;
  }
  uint64_t factor = merge_factor(profile);
  for (uint32_t i = 0; i < count; i++)
    places[i] =
        (struct place){totals->row_of[i], (uint32_t)(profile_sample(profile, i)->slot / factor), i};
  qsort(places, count, sizeof *places, compare_places);

  struct page_rates rates = {0};
  for (uint32_t first = 0, end = 0; first < count; first = end) {
    while (end < count && places[end].row == places[first].row)
      end++;
    put_row(text, profile, places + first, places + end, totals->rows[places[first].row], &rates);
  }
  uint64_t slot_ns;
  return __builtin_mul_overflow(profile_info(profile)->slot_ns, factor, &slot_ns) ? UINT64_MAX
                                                                                  : slot_ns;
}

// Returns the slots skipped before it.
static uint64_t take_cell(struct cursor *text, struct page_rates *rates,
                          struct profile_sample *cell, struct profile_sample *left) {
  uint64_t gap = page_take_values(text, cell, rates);
  if (cell->count > left->count || cell->time_ns > left->time_ns || cell->events > left->events)
    cursor_fail(text);
  take_out(cell, left);
  return gap;
}

int page_slots_decode_row(struct cursor *text, struct page_rates *rates,
                          struct profile_sample total, struct profile *profile,
                          struct error *error) {
  uint64_t earlier_cells = page_take_digits(text), next_slot = 0;
  for (uint64_t i = 0; i <= earlier_cells; i++) {
    struct profile_sample cell = total;
    uint64_t gap =
        i < earlier_cells ? take_cell(text, rates, &cell, &total) : page_take_digits(text);
    if (gap > UINT32_MAX || next_slot + gap > UINT32_MAX)
      cursor_fail(text);
    if (text->failed)
      break;
    cell.slot = (uint32_t)(next_slot + gap);
    next_slot += gap + 1;
    profile_add_sample(profile, &cell);
    int result = input_check_limits(profile, error);
    if (result < 0)
      return result;
  }
  return 0;
}
