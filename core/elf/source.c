#include "elf/source.h"

#include <errno.h>

uint64_t file_serial_next(void) {
  static _Atomic uint64_t last;
  return ++last;
}

ssize_t elf_source_read(struct elf_source *source, void *out, size_t size, uint64_t offset) {
  ssize_t got = size && offset <= INT64_MAX - size ? source->read(source, out, size, offset) : 0;
  source->would_wait |= got == -EAGAIN;
  return got;
}

static ssize_t fd_source_read(struct elf_source *source, void *out, size_t size, uint64_t offset) {
  int fd = ((struct fd_source *)source)->fd;
  ssize_t got = TEMP_FAILURE_RETRY(pread(fd, out, size, (off_t)offset));
  return got < 0 ? -errno : got;
}

struct fd_source fd_source_make(int fd) {
  return (struct fd_source){{fd_source_read, file_serial_next()}, fd};
}

static ssize_t memory_source_read(struct elf_source *source, void *out, size_t size,
                                  uint64_t offset) {
  const struct memory_source *memory = (struct memory_source *)source;
  if (offset >= memory->size)
    return 0;
  size = MIN(size, memory->size - offset);
  memcpy(out, memory->bytes + offset, size);
  return (ssize_t)size;
}

struct memory_source memory_source_make(const void *bytes, size_t size) {
  return (struct memory_source){{memory_source_read, file_serial_next()}, bytes, size};
}

int file_range_read(const struct file_range *range, uint64_t offset, void *out, size_t size) {
  if (offset > range->size || size > range->size - offset)
    return -EBADMSG;
  ssize_t got = size ? elf_source_read(range->source, out, size, range->offset + offset) : 0;
  return got < 0 ? (int)got : (size_t)got == size ? 0 : -EBADMSG;
}
