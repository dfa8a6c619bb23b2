#include "backends/probe/heap/inspect.h"

#include "base/clock.h"
#include "process/procfs.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

enum {
  STRETCH_PAGES = 64,
  FREE_LIST_SPAN_BYTES = 64 * KIB,
  GLIBC_PREVIOUS_IN_USE = 1,
  GLIBC_FLAGS = 7,
  GLIBC_MOST_SLACK_BYTES = 64,
  GLIBC_MOST_CACHED_BYTES = 1032,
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

static bool is_near(uint64_t link, uint64_t address, uint64_t bytes) {
  return link % 8 == 0 && link - (address - bytes) < 2 * bytes;
}

// A chunk that is freed between two free ones keeps its header, and so does the next. Only the one
// before it changes, and now covers it. The second reading guards against a neighbour in motion.
static bool glibc_has_merged(const struct heap_reader *reader, uint64_t address, uint64_t size) {
  struct {
    uint64_t previous_size, size;
  } chunk, again;
  uint64_t previous;
  return heap_peek(reader, address - sizeof chunk, &chunk, sizeof chunk) &&
         !(chunk.size & GLIBC_PREVIOUS_IN_USE) && chunk.previous_size < address &&
         heap_peek(reader, address - sizeof previous - chunk.previous_size, &previous,
                   sizeof previous) &&
         (previous & ~(uint64_t)GLIBC_FLAGS) >= chunk.previous_size + size &&
         heap_peek(reader, address - sizeof again, &again, sizeof again) &&
         memcmp(&chunk, &again, sizeof chunk) == 0;
}

// A chunk in a bin is marked in the next one's header. One in a thread's cache or a fast bin is
// not, but begins with a link, which since glibc 2.32 is mixed with its own address.
static bool glibc_has_freed(const struct heap_reader *reader, const struct inspected_block *block,
                            uint64_t header, const uint64_t *words) {
  uint64_t size = header & ~(uint64_t)GLIBC_FLAGS, next_header;
  if (size < block->size || size > block->size + GLIBC_MOST_SLACK_BYTES)
    return true;
  if (heap_peek(reader, block->address + size - sizeof header, &next_header, sizeof next_header) &&
      !(next_header & GLIBC_PREVIOUS_IN_USE))
    return true;
  if (!(header & GLIBC_PREVIOUS_IN_USE) && glibc_has_merged(reader, block->address, size))
    return true;
  uint64_t link = words[0] ^ block->address >> 12;
  // At low addresses the mixing changes too little to tell a link from a pointer.
  return size <= GLIBC_MOST_CACHED_BYTES + sizeof header && block->has_words &&
         words[0] != block->words[0] &&
         (!link || (block->address >> 44 && is_near(link, block->address, 1024 * MIB)));
}

static void look_inside(const struct heap_reader *reader, struct inspected_block *block) {
  uint64_t header = 0, words[2] = {0};
  bool has_header = block->allocator == HEAP_GLIBC || block->allocator == HEAP_MUSL;
  if (!heap_peek(reader, block->address, words, MIN(block->size, sizeof words)) ||
      (has_header && !heap_peek(reader, block->address - sizeof header, &header, sizeof header)))
    return;
  if (block->allocator == HEAP_GLIBC)
    block->is_free = glibc_has_freed(reader, block, header, words);
  else if (block->allocator == HEAP_MUSL)
    block->is_free = (uint8_t)(header >> 40) == MUSL_FREED_INDEX;
  // These two link a free block to one close by, through its first word alone.
  else if (block->allocator == HEAP_TCMALLOC || block->allocator == HEAP_MIMALLOC)
    block->is_free = block->has_words && words[0] != block->words[0] &&
                     words[1] == block->words[1] &&
                     is_near(words[0], block->address, FREE_LIST_SPAN_BYTES);
  if (!block->has_words)
    memcpy(block->words, words, sizeof words);
  block->has_words = true;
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
  if (result == 0 && fd >= 0 && inspection->count)
    jemalloc_find_root(&reader, &inspection->jemalloc);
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
