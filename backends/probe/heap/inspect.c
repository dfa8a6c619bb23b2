#include "backends/probe/heap/inspect.h"

#include "backends/probe/heap/allocators.h"
#include "backends/probe/heap/glibc.h"
#include "backends/probe/heap/jemalloc.h"
#include "base/clock.h"
#include "process/procfs.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

enum {
  STRETCH_PAGES = 64,
  FREE_LIST_SPAN_BYTES = 64 * KIB,
  LINKING_NEIGHBOURS = 4,
  MUSL_FREED_INDEX = 255,
};

static bool measure_residence(const struct heap_reader *reader, struct inspected_block *block) {
  uint64_t page_bytes = reader->page_bytes, end = block->address + block->size;
  uint64_t first = block->address / page_bytes, count = (end - 1) / page_bytes + 1 - first;
  uint64_t stride = STRETCH_PAGES * (1 + (count - 1) / LIMIT_HEAP_INSPECTED_PAGES);
  uint64_t seen_bytes = 0, resident_bytes = 0, entries[STRETCH_PAGES];
  for (uint64_t at = 0; at < count; at += stride) {
    size_t length = MIN(count - at, (uint64_t)STRETCH_PAGES);
    if (!heap_read_pages(reader, first + at, length, entries))
      return false;
    for (size_t i = 0; i < length; i++) {
      uint64_t start = (first + at + i) * page_bytes;
      uint64_t bytes = MIN(start + page_bytes, end) - MAX(start, block->address);
      seen_bytes += bytes;
      resident_bytes += entries[i] & (PAGE_IS_PRESENT | PAGE_IS_SWAPPED) ? bytes : 0;
    }
  }
  block->resident_bytes =
      (uint64_t)((double)resident_bytes / (double)seen_bytes * (double)block->size);
  return true;
}

// The last of a list of free blocks has no link to a neighbour, but a neighbour has one to it.
static bool is_linked_to(const struct heap_reader *reader, const struct inspected_block *block) {
  uint64_t step = heap_footprint(block->allocator, block->size), link;
  for (uint64_t at = block->address - LINKING_NEIGHBOURS * step;
       at <= block->address + LINKING_NEIGHBOURS * step; at += step)
    if (at != block->address && heap_peek(reader, at, &link, sizeof link) && link == block->address)
      return true;
  return false;
}

static void look_inside(const struct heap_reader *reader, struct inspected_block *block) {
  uint64_t header = 0, words[2] = {0};
  bool has_header = block->allocator == HEAP_MUSL;
  if (!heap_peek(reader, block->address, words, MIN(block->size, sizeof words)) ||
      (has_header && !heap_peek(reader, block->address - sizeof header, &header, sizeof header)))
    return;
  // A block in use can still begin with the link that it had when it was last free.
  bool has_changed = block->has_words && words[0] != block->words[0];
  if (block->allocator == HEAP_GLIBC)
    block->is_free =
        glibc_has_freed(reader, block->address, block->size, has_changed ? words : NULL);
  else if (block->allocator == HEAP_MUSL)
    block->is_free = (uint8_t)(header >> 40) == MUSL_FREED_INDEX;
  // These two link a free block to one close by, through its first word alone.
  else if (block->allocator == HEAP_TCMALLOC || block->allocator == HEAP_MIMALLOC)
    block->is_free = has_changed && words[1] == block->words[1] &&
                     (heap_is_near(words[0], block->address, FREE_LIST_SPAN_BYTES) ||
                      is_linked_to(reader, block));
  if (!block->has_words)
    memcpy(block->words, words, sizeof words);
  block->has_words = true;
}

// A huge page is as long as a page of entries maps, and lies in frames that are aligned as it is.
static uint64_t fault_bytes(const struct heap_reader *reader, uint64_t page, uint64_t entry) {
  uint64_t pages = reader->page_bytes / sizeof entry, frame = entry & PAGE_FRAME_MASK, ends[2];
  uint64_t first = page - page % pages, first_frame = frame - page % pages;
  bool is_huge = frame && first_frame % pages == 0 && heap_read_pages(reader, first, 1, &ends[0]) &&
                 heap_read_pages(reader, first + pages - 1, 1, &ends[1]) &&
                 (ends[0] & PAGE_FRAME_MASK) == first_frame &&
                 (ends[1] & PAGE_FRAME_MASK) == first_frame + pages - 1;
  return reader->page_bytes * (is_huge ? pages : 1);
}

// No allocator can say that a page is not another's, unless they all have records to read.
static struct page_census take_census(const struct heap_reader *reader,
                                      const struct inspection *inspection,
                                      const struct glibc_free_chunks *chunks,
                                      const struct inspected_touch *touch) {
  uint64_t address = touch->address;
  uint32_t glibc = 1U << HEAP_GLIBC, jemalloc = 1U << HEAP_JEMALLOC;
  struct page_census census = {sonde_HeapContent_HEAP_CONTENT_LARGE};
  if (!inspection->allocators || inspection->allocators & ~(glibc | jemalloc))
    return (struct page_census){0};
  if (inspection->allocators & jemalloc)
    census = jemalloc_census(reader, &inspection->jemalloc, address);
  // Only its past tells whether a slab's page was first another block's.
  if (census.block_bytes && touch->census.content &&
      (touch->census.content != census.content || touch->census.block_bytes != census.block_bytes))
    census.content = sonde_HeapContent_HEAP_CONTENT_REUSED;
  if (inspection->allocators & glibc && census.content == sonde_HeapContent_HEAP_CONTENT_LARGE &&
      !census.is_free)
    census = glibc_census(reader, chunks, address);
  return census;
}

// A page that is only read is the kernel's one of zeroes, and so shared from the start.
static void inspect_touches(const struct heap_reader *reader, const struct inspection *inspection) {
  struct glibc_free_chunks chunks;
  glibc_list_free_chunks(reader, &inspection->glibc, &chunks);
  for (size_t i = 0; i < inspection->touch_count; i++) {
    struct inspected_touch *touch = &inspection_touches(inspection)[i];
    uint64_t page = touch->address / reader->page_bytes, entry;
    if (!heap_read_pages(reader, page, 1, &entry) || entry & PAGE_IS_OF_FILE ||
        !(entry & (PAGE_IS_PRESENT | PAGE_IS_SWAPPED)))
      touch->bytes = 0;
    else if (!touch->bytes && entry & PAGE_IS_EXCLUSIVE)
      touch->bytes = fault_bytes(reader, page, entry);
    if (touch->bytes && entry & PAGE_IS_PRESENT)
      touch->census = take_census(reader, inspection, &chunks, touch);
  }
}

static int measure_process(struct inspection *inspection) {
  uint64_t resident_kib, swapped_kib = 0, writable_kib;
  inspection->time_ns = clock_now_ns();
  if (proc_status_number(inspection->tid, "RssAnon", false, &resident_kib) < 0 ||
      proc_status_number(inspection->tid, "VmData", false, &writable_kib) < 0)
    return -ESRCH;
  proc_status_number(inspection->tid, "VmSwap", false, &swapped_kib);
  inspection->anonymous_bytes = (resident_kib + swapped_kib) * KIB;
  inspection->writable_bytes = writable_kib * KIB;
  return 0;
}

int heap_inspect(struct helper_data *request, struct helper_data *answer) {
  struct inspection *inspection = (void *)request->bytes.data;
  char path[64];
  snprintf(path, sizeof path, "/proc/%u/pagemap", inspection->tid);
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
  inspection->is_denied = fd < 0 && errno == EACCES;
  struct heap_reader reader = {inspection->tid, fd, (uint64_t)getpagesize()};
  int result = measure_process(inspection);
  if (result == 0 && fd >= 0) {
    glibc_find_root(&reader, &inspection->glibc);
    jemalloc_find_root(&reader, &inspection->jemalloc);
  }
  if (result == 0 && fd >= 0 && inspection->touch_count)
    inspect_touches(&reader, inspection);
  for (size_t i = 0; result == 0 && fd >= 0 && i < inspection->count; i++) {
    struct inspected_block *block = &inspection->blocks[i];
    block->is_known = measure_residence(&reader, block);
    if (block->allocator == HEAP_JEMALLOC)
      block->is_free =
          jemalloc_has_freed(&reader, &inspection->jemalloc, block->address, block->size);
    else if (block->is_known && block->allocator)
      look_inside(&reader, block);
  }
  // What was read while the process was exiting would make every block look freed.
  uint64_t unused;
  if (result < 0 || proc_status_number(inspection->tid, "RssAnon", false, &unused) < 0)
    return -ESRCH;
  buffer_append(&answer->bytes, request->bytes.data, request->bytes.size);
  return answer->bytes.failed ? -ENOMEM : 0;
}
