#include "trace/page.h"

#define COMMIT_FOLLOWS_GAP 0x80000000U
#define COMMIT_HAS_LOST_COUNT 0x40000000U

enum {
  TYPE_BITS = 5,
  DELTA_BITS = 27,
  STAMP_BITS = 59,
  // Types 1 to 28 are events of that many words.
  TYPE_LONG_EVENT = 0,
  TYPE_PADDING = 29,
  TYPE_TIME_EXTEND = 30,
  TYPE_TIME_STAMP = 31,
  WORD_BYTES = 4,
};

struct page page_open(const uint8_t *bytes, size_t size, size_t long_bytes) {
  struct cursor all = cursor_make(bytes, size);
  struct page page = {.time_ns = cursor_u64(&all)};
  uint32_t commit = (uint32_t)cursor_uint(&all, long_bytes); // the flags are sign-extended
  page.rest = cursor_slice(&all, commit & (COMMIT_HAS_LOST_COUNT - 1));
  page.follows_gap = commit & COMMIT_FOLLOWS_GAP;
  if (commit & COMMIT_HAS_LOST_COUNT)
    page.lost = cursor_uint(&all, long_bytes);
  return page;
}

bool page_next(struct page *page) {
  struct cursor *rest = &page->rest;
  while (cursor_left(rest)) {
    uint32_t header = cursor_u32(rest);
    uint32_t type = header & ((1U << TYPE_BITS) - 1), delta = header >> TYPE_BITS;
    if (type == TYPE_PADDING && !delta) // to the end of the page
      return false;
    if (type >= TYPE_TIME_EXTEND) {
      uint64_t time = (uint64_t)cursor_u32(rest) << DELTA_BITS | delta;
      page->time_ns = time + (type == TYPE_TIME_STAMP ? page->time_ns >> STAMP_BITS << STAMP_BITS
                                                      : page->time_ns);
      continue;
    }
    // A length in a word of its own counts that word.
    uint64_t size = type == TYPE_LONG_EVENT || type == TYPE_PADDING
                        ? (uint64_t)cursor_u32(rest) - WORD_BYTES
                        : type * WORD_BYTES;
    page->data = cursor_take(rest, size);
    page->size = (size_t)size;
    page->time_ns += delta; // also for padding, which is an event that was discarded
    if (type != TYPE_PADDING && !rest->failed)
      return true;
  }
  return false;
}
