// Where a file's bytes come from: a descriptor, memory, another process or another machine. All
// that reads ELF goes through one of these. Bytes are copied and never mapped, since a file can
// shrink.
#pragma once

#include "base/cursor.h"
#include <sys/types.h>

struct elf_source {
  // Returns how many bytes it read, which is fewer only at the end of the file, or a negative
  // errno. -EAGAIN: the bytes have been asked for, and the read would have to wait for them.
  ssize_t (*read)(struct elf_source *source, void *out, size_t size, uint64_t offset);
  uint64_t serial; // from file_serial_next: addresses are reused, so caches go by this
  // Set by a read that gave -EAGAIN. Whatever was then concluded from the file must be dropped.
  // Whoever means to look at it clears it first.
  bool would_wait;
};

// A number that no other file of this process has had.
uint64_t file_serial_next(void);

ssize_t elf_source_read(struct elf_source *source, void *out, size_t size, uint64_t offset);

// Each borrows what it is given.
struct fd_source {
  struct elf_source source;
  int fd;
};

struct memory_source {
  struct elf_source source;
  const uint8_t *bytes;
  size_t size;
};

struct fd_source fd_source_make(int fd);
struct memory_source memory_source_make(const void *bytes, size_t size);

// Some bytes of a file. Zeroed, it is empty.
struct file_range {
  struct elf_source *source;
  uint64_t offset, size;
};

// Reads exactly `size` bytes. Returns 0, -EBADMSG if the range or the file ends first, or the
// source's error.
int file_range_read(const struct file_range *range, uint64_t offset, void *out, size_t size);
