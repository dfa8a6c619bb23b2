// How each row of a page's "samples" is spread over time, as compact text. A cell is what one row
// has in one slot. docs/layouts.md describes the encoding, and viewer/slots.js decodes it too.
#pragma once

#include "base/error.h"
#include "formats/page_digits.h"
#include "profile/sample_totals.h"

// Limit: slots of a page's timeline. Past it: they are merged.
#define LIMIT_PAGE_SLOTS 2000U

// Appends the cells of a profile that has `slot_ns`, merged down to LIMIT_PAGE_SLOTS slots.
// Returns the length of those slots in nanoseconds. A failed allocation marks `text`.
uint64_t page_slots_encode(const struct profile *profile, const struct sample_totals *totals,
                           struct buffer *text);

// Adds the cells of the next row, whose sums are in `total`. Damage fails `text`, and an error is
// a limit of the profile.
int page_slots_decode_row(struct cursor *text, struct page_rates *rates,
                          struct profile_sample total, struct profile *profile,
                          struct error *error);
