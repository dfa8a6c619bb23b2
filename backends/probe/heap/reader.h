// Reads a running process without bringing any of its pages into memory. For a helper.
#pragma once

#include "base/macros.h"

#define PAGE_IS_PRESENT (UINT64_C(1) << 63)
#define PAGE_IS_SWAPPED (UINT64_C(1) << 62)

struct heap_reader {
  uint32_t tid;
  int pagemap_fd;
  uint64_t page_bytes;
};

// The entries of /proc/PID/pagemap.
bool heap_read_pages(const struct heap_reader *reader, uint64_t page, size_t count,
                     uint64_t *entries);
// At most a page's length. False unless all of it is in memory.
bool heap_peek(const struct heap_reader *reader, uint64_t address, void *out, size_t size);
