// One page of the kernel's ring buffer: a time, a length, then events that each carry the time
// since the one before. libtraceevent's reader for these trusts every length; this one trusts none.
#pragma once

#include "base/cursor.h"

struct page {
  struct cursor rest; // `failed` once the page has proved malformed
  bool follows_gap;
  uint64_t lost; // before this page; 0 if it had no room to say
  // The current event:
  uint64_t time_ns;
  const uint8_t *data;
  size_t size;
};

// `long_bytes` is the size of the kernel's long.
struct page page_open(const uint8_t *bytes, size_t size, size_t long_bytes);
// Moves to the next event. False at the end.
bool page_next(struct page *page);
