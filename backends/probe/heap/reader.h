// Reads a running process without bringing any of its pages into memory. For a helper.
#pragma once

#include "base/macros.h"

#define PAGE_IS_PRESENT (UINT64_C(1) << 63)
#define PAGE_IS_SWAPPED (UINT64_C(1) << 62)
#define PAGE_IS_OF_FILE (UINT64_C(1) << 61)
#define PAGE_IS_EXCLUSIVE (UINT64_C(1) << 56)
#define PAGE_FRAME_MASK ((UINT64_C(1) << 55) - 1) // 0 without CAP_SYS_ADMIN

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

// Whether a word could be a pointer to within so many bytes of an address.
static inline bool heap_is_near(uint64_t word, uint64_t address, uint64_t bytes) {
  return word % 8 == 0 && word - (address - bytes) < 2 * bytes;
}
