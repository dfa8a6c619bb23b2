#include "formats/page_slots.h"

#include "base/clock.h"
#include "formats/input_limits.h"

enum {
  // By wall clock every thread has a cell in every slot.
  WALL_SLOTS = 600,
  SHORTEST_WALL_SLOT_MS = 10,
  SAMPLES_IN_A_SLOT = 3,
};

static void take_out(const struct profile_sample *cell, struct profile_sample *left) {
  left->count -= cell->count;
  left->time_ns -= cell->time_ns;
  left->events -= cell->events;
}

struct place {
  uint32_t row, slot;
  const struct profile_sample *sample;
};

static int compare_places(const void *left, const void *right) {
  const struct place *a = left, *b = right;
  if (a->row != b->row)
    return a->row < b->row ? -1 : 1;
  return (a->slot > b->slot) - (a->slot < b->slot);
}

// How many slots become one, so that the last is below `most`.
static uint64_t merge_factor(uint64_t last, uint64_t most) {
  static const unsigned steps[] = {1, 2, 5};
  for (uint64_t power = 1;; power *= 10)
    for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
      if (last / (steps[i] * power) < most)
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
static void put_row(struct buffer *text, const struct place *at, const struct place *end,
                    struct profile_sample left, struct page_rates *rates) {
  uint64_t earlier_cells = 0, next_slot = 0;
  for (const struct place *place = at + 1; place < end; place++)
    earlier_cells += place->slot != place[-1].slot;
  page_put_digits(text, earlier_cells);
  for (; earlier_cells > 0; earlier_cells--) {
    struct profile_sample cell = {.slot = at->slot};
    for (; at->slot == cell.slot; at++)
      profile_sample_add_values(&cell, at->sample);
    put_cell(text, cell.slot - next_slot, cell, &left, rates);
    next_slot = cell.slot + 1;
  }
  page_put_digits(text, at->slot - next_slot);
}

// With exact times a span is one row, however long. Each of `cells` has a row of the totals for its
// stack. Returns 0 or -ENOMEM.
static int spread_spans(const struct profile *profile, const struct sample_totals *totals,
                        struct sample_table *cells) {
  const struct profile_info *info = profile_info(profile);
  uint64_t shortest_ns = SHORTEST_WALL_SLOT_MS * NS_PER_MS;
  // Slots that had a sample only now and then would be drawn as stripes.
  uint64_t factor =
      MAX(merge_factor(info->duration_ns / shortest_ns, WALL_SLOTS),
          merge_factor(MIN(info->period_ns, NS_PER_S) / shortest_ns * SAMPLES_IN_A_SLOT, 1));
  *cells = (struct sample_table){.slot_ns = shortest_ns * factor, .is_coarse = true};
  int result = 0;
  for (uint32_t i = 0, count = profile_sizes(profile).samples; result == 0 && i < count; i++) {
    struct timed_sample timed = profile_timed_sample(profile, i);
    timed.sample.stack = totals->row_of[i];
    result = sample_table_add_timed(cells, &timed);
    if (result == 0 && sample_table_is_full(cells) && cells->row_count > 2 * (size_t)totals->count)
      result = sample_table_merge_slots(cells, 2);
  }
  return result;
}

uint64_t page_slots_encode(const struct profile *profile, const struct sample_totals *totals,
                           struct buffer *text) {
  const struct profile_info *info = profile_info(profile);
  bool has_spans =
      strcmp(info->time_name, "wall") == 0 && info->duration_ns / info->slot_ns >= LIMIT_PAGE_SLOTS;
  CLEANUP(sample_table_clear) struct sample_table cells = {0};
  text->failed |= has_spans && spread_spans(profile, totals, &cells) < 0;
  uint32_t count = has_spans ? (uint32_t)cells.row_count : profile_sizes(profile).samples;
  AUTO_FREE struct place *places = calloc(count + 1, sizeof *places);
  if (!places) {
    text->failed = true;
    return 0;
  }
  uint64_t slot_ns = has_spans ? cells.slot_ns : info->slot_ns;
  uint64_t last = info->duration_ns ? (info->duration_ns - 1) / slot_ns : 0;
  for (uint32_t i = 0; i < count; i++) {
    const struct profile_sample *sample = has_spans ? &cells.rows[i] : profile_sample(profile, i);
    places[i] = (struct place){has_spans ? sample->stack : totals->row_of[i], .sample = sample};
    last = MAX(last, (uint64_t)sample->slot);
  }
  uint64_t factor = merge_factor(last, LIMIT_PAGE_SLOTS);
  for (uint32_t i = 0; i < count; i++)
    places[i].slot = (uint32_t)(places[i].sample->slot / factor);
  qsort(places, count, sizeof *places, compare_places);

  struct page_rates rates = {0};
  for (uint32_t first = 0, end = 0; first < count; first = end) {
    while (end < count && places[end].row == places[first].row)
      end++;
    put_row(text, places + first, places + end, totals->rows[places[first].row], &rates);
  }
  return __builtin_mul_overflow(slot_ns, factor, &slot_ns) ? UINT64_MAX : slot_ns;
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
