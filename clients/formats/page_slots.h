// How each row of a page's "samples" is spread over time, as compact text. A cell is what one row
// has in one slot. docs/outputs.md describes the encoding, and page/slots.js decodes it too.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/sample_totals.h"

// Limit: slots of a page's timeline. Past it: they are merged.
#define LIMIT_PAGE_SLOTS 2000U

// What one sample stood for in the last cell that said so.
struct page_slots_rates {
  uint64_t time_ns, events;
};

// Appends the cells of a profile that has `slot_ns`, merged down to LIMIT_PAGE_SLOTS slots.
// Returns the length of those slots in nanoseconds. A failed allocation marks `text`.
uint64_t page_slots_encode(const struct profile *profile, const struct sample_totals *totals,
                           struct buffer *text);

struct page_slots_decoder {
  const char *text; // what is still to read
  struct page_slots_rates rates;
  bool is_damaged;
};

// Adds the cells of the next row, whose sums are in `total`. Fails only at a limit of the profile.
int page_slots_decode_row(struct page_slots_decoder *decoder, struct profile_sample total,
                          struct profile *profile, struct error *error);
