#include "symbols/blob.h"
#include <errno.h>
#include <sys/mman.h>

enum {
  HUGE_PAGE_BYTES = 2 * MIB
};

void blob_free(struct blob *blob) {
  free(blob->data);
  *blob = (struct blob){0};
}

int blob_allocate(struct blob *blob, uint64_t size) {
  *blob = (struct blob){0};
  if (size > LIMIT_MODULE_SECTION_BYTES)
    return -EFBIG;
  if (size < HUGE_PAGE_BYTES / 2) {
    blob->data = malloc((size_t)size + 1);
  } else {
    size_t rounded = ((size_t)size / HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES;
    blob->data = aligned_alloc(HUGE_PAGE_BYTES, rounded);
    blob_prepare_memory(blob->data, rounded);
  }
  if (!blob->data)
    return -ENOMEM;
  blob->size = (size_t)size;
  blob->data[size] = 0;
  return 0;
}

void blob_prepare_memory(void *memory, size_t size) {
  size_t skipped = -(uintptr_t)memory % HUGE_PAGE_BYTES;
  if (memory && size >= skipped + HUGE_PAGE_BYTES)
    madvise((char *)memory + skipped, (size - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES,
            MADV_HUGEPAGE);
}
