// Numbers as compact text, for a page's times and its large tables. docs/layouts.md describes it,
// and viewer/data.js decodes it too.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include "profile/profile.h"

// What one sample stood for in the last values that said so. It starts zeroed.
struct page_rates {
  uint64_t time_ns, events;
};

void page_put_digits(struct buffer *text, uint64_t number);
uint64_t page_take_digits(struct cursor *text);

// A sample's count, time and events, after a number of the caller's own.
void page_put_values(struct buffer *text, uint64_t number, const struct profile_sample *sample,
                     struct page_rates *rates);
uint64_t page_take_values(struct cursor *text, struct profile_sample *sample,
                          struct page_rates *rates);
