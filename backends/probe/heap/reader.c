#include "backends/probe/heap/reader.h"

#include "process/tracee.h"

bool heap_read_pages(const struct heap_reader *reader, uint64_t page, size_t count,
                     uint64_t *entries) {
  return pread(reader->pagemap_fd, entries, count * sizeof *entries,
               (off_t)(page * sizeof *entries)) == (ssize_t)(count * sizeof *entries);
}

bool heap_peek(const struct heap_reader *reader, uint64_t address, void *out, size_t size) {
  uint64_t entries[2];
  size_t count = address % reader->page_bytes + size > reader->page_bytes ? 2 : 1;
  return heap_read_pages(reader, address / reader->page_bytes, count, entries) &&
         entries[0] & entries[count - 1] & PAGE_IS_PRESENT &&
         tracee_read(reader->tid, address, out, size);
}
