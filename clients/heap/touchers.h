// Judges each sampled page of a process's growth. Some are in blocks like those that the windows
// saw, and may set their weights. The others must not: they are in a rare large block, in a size
// that was hardly seen, or in no block at all. The code that first touched such a page is shown for
// it, unless that code is known to free what it takes.
#pragma once

#include "heap/weights.h"

enum {
  // Blocks are told apart by their size, in four steps to each doubling. All large ones are alike.
  HEAP_UNKNOWN_STRATUM = 0,
  HEAP_LARGE_STRATUM = 29,
  HEAP_STRATA,
};

struct heap_page {
  const struct heap_touch *touch;
  enum {
    HEAP_PAGE_CLAIMED,
    HEAP_PAGE_IN_BLOCK, // one that was seen, and counts already
    HEAP_PAGE_UNEXPLAINED,
    HEAP_PAGE_SHOWN,
  } verdict;
  uint8_t stratum;
  // May be NULL. A block that was seen to be kept in its toucher's pages, where no other stack's
  // was.
  const struct heap_block *owner;
  struct heap_toucher *toucher;
};

uint8_t heap_stratum_of(const struct heap_block *block);

// `pages` have their touches, and are in order of address. None is shown unless together they have
// `least_shown_bytes`. Blocks that shown pages stand for then stand only for themselves. Returns 0
// or -ENOMEM.
int heap_pages_judge(struct heap_page *pages, size_t count, const struct heap_observations *seen,
                     struct heap_weighed_block *blocks, size_t block_count,
                     double least_shown_bytes);
