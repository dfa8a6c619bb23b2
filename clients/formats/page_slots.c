#include "formats/page_slots.h"

#include "formats/input.h"
#include <string.h>

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

enum {
  DIGIT_BITS = 5,
  DIGIT_CONTINUES = 1 << DIGIT_BITS,

  // The values that a cell spells out, in the low bits of its first number.
  HAS_COUNT = 1,
  HAS_TIME = 2,
  HAS_EVENTS = 4,
  FLAG_BITS = 3,
};

static uint64_t multiply_saturating(uint64_t a, uint64_t b) {
  uint64_t product;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

// Takes the cell out of what is left of its row, and learns its rates.
static void finish_cell(const struct profile_sample *cell, struct profile_sample *left,
                        struct page_slots_rates *rates) {
  left->count -= cell->count;
  left->time_ns -= cell->time_ns;
  left->events -= cell->events;
  if (cell->count)
    *rates = (struct page_slots_rates){cell->time_ns / cell->count, cell->events / cell->count};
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

static void put_number(struct buffer *text, uint64_t number) {
  for (; number >= DIGIT_CONTINUES; number >>= DIGIT_BITS)
    buffer_append_byte(text, (uint8_t)digits[DIGIT_CONTINUES | number % DIGIT_CONTINUES]);
  buffer_append_byte(text, (uint8_t)digits[number]);
}

static void put_cell(struct buffer *text, uint64_t gap, struct profile_sample cell,
                     struct profile_sample *left, struct page_slots_rates *rates) {
  // A row whose sum stopped at UINT64_MAX is less than its cells.
  cell.count = MIN(cell.count, left->count);
  cell.time_ns = MIN(cell.time_ns, left->time_ns);
  cell.events = MIN(cell.events, left->events);
  unsigned flags =
      (cell.count != 1 ? HAS_COUNT : 0) |
      (cell.time_ns != multiply_saturating(cell.count, rates->time_ns) ? HAS_TIME : 0) |
      (cell.events != multiply_saturating(cell.count, rates->events) ? HAS_EVENTS : 0);
  put_number(text, gap << FLAG_BITS | flags);
  if (flags & HAS_COUNT)
    put_number(text, cell.count);
  if (flags & HAS_TIME)
    put_number(text, cell.time_ns);
  if (flags & HAS_EVENTS)
    put_number(text, cell.events);
  finish_cell(&cell, left, rates);
}

// The places from `at` to `end` are those of one row, by slot.
static void put_row(struct buffer *text, const struct profile *profile, const struct place *at,
                    const struct place *end, struct profile_sample left,
                    struct page_slots_rates *rates) {
  uint64_t earlier_cells = 0, next_slot = 0;
  for (const struct place *place = at + 1; place < end; place++)
    earlier_cells += place->slot != place[-1].slot;
  put_number(text, earlier_cells);
  for (; earlier_cells > 0; earlier_cells--) {
    struct profile_sample cell = {.slot = at->slot};
    for (; at->slot == cell.slot; at++)
      profile_sample_add_values(&cell, profile_sample(profile, at->sample));
    put_cell(text, cell.slot - next_slot, cell, &left, rates);
    next_slot = cell.slot + 1;
  }
  put_number(text, at->slot - next_slot);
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

  struct page_slots_rates rates = {0};
  for (uint32_t first = 0, end = 0; first < count; first = end) {
    while (end < count && places[end].row == places[first].row)
      end++;
    put_row(text, profile, places + first, places + end, totals->rows[places[first].row], &rates);
  }
  return multiply_saturating(profile_info(profile)->slot_ns, factor);
}

static uint64_t take_number(struct page_slots_decoder *decoder) {
  uint64_t number = 0;
  for (unsigned shift = 0; shift < 64; shift += DIGIT_BITS) {
    const char *found = memchr(digits, *decoder->text, sizeof digits - 1);
    if (!found)
      break;
    decoder->text++;
    uint64_t digit = (uint64_t)(found - digits), bits = digit % DIGIT_CONTINUES;
    if (bits > UINT64_MAX >> shift)
      break;
    number |= bits << shift;
    if (digit < DIGIT_CONTINUES)
      return number;
  }
  decoder->is_damaged = true;
  return 0;
}

// Returns the slots skipped before it.
static uint64_t take_cell(struct page_slots_decoder *decoder, struct profile_sample *cell,
                          struct profile_sample *left) {
  uint64_t head = take_number(decoder);
  cell->count = head & HAS_COUNT ? take_number(decoder) : 1;
  cell->time_ns = head & HAS_TIME ? take_number(decoder)
                                  : multiply_saturating(cell->count, decoder->rates.time_ns);
  cell->events = head & HAS_EVENTS ? take_number(decoder)
                                   : multiply_saturating(cell->count, decoder->rates.events);
  decoder->is_damaged |=
      cell->count > left->count || cell->time_ns > left->time_ns || cell->events > left->events;
  finish_cell(cell, left, &decoder->rates);
  return head >> FLAG_BITS;
}

int page_slots_decode_row(struct page_slots_decoder *decoder, struct profile_sample total,
                          struct profile *profile, struct error *error) {
  uint64_t earlier_cells = take_number(decoder), next_slot = 0;
  for (uint64_t i = 0; i <= earlier_cells; i++) {
    struct profile_sample cell = total;
    uint64_t gap = i < earlier_cells ? take_cell(decoder, &cell, &total) : take_number(decoder);
    decoder->is_damaged |= gap > UINT32_MAX || next_slot + gap > UINT32_MAX;
    if (decoder->is_damaged)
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
