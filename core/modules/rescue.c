#include "modules/rescue.h"

#include "base/text.h"
#include "elf/elf_file.h"
#include "process/tracee.h"
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

// Limit: a deleted library that is copied from memory. Past it: its stacks are marked
// `[truncated]`.
#define LIMIT_RESCUED_BYTES (4 * MIB)

struct image {
  uint32_t tid;
  uint64_t bias;
  int fd;
  uint64_t copied_bytes;
};

static bool peek(uint32_t tid, uint64_t address, void *out, size_t size) {
  return tracee_read_some(tid, address, out, size) == (ssize_t)size;
}

static bool put(const struct image *image, const void *bytes, size_t size, uint64_t offset) {
  return offset <= INT32_MAX && pwrite(image->fd, bytes, size, (off_t)offset) == (ssize_t)size;
}

static bool copy_segment(struct image *image, const Elf64_Phdr *segment) {
  uint8_t bytes[64 * KIB];
  if (segment->p_filesz > LIMIT_RESCUED_BYTES - image->copied_bytes)
    return false;
  image->copied_bytes += segment->p_filesz;
  for (uint64_t at = 0; at < segment->p_filesz; at += sizeof bytes) {
    size_t size = (size_t)MIN(sizeof bytes, segment->p_filesz - at);
    if (!peek(image->tid, image->bias + segment->p_vaddr + at, bytes, size) ||
        !put(image, bytes, size, segment->p_offset + at))
      return false;
  }
  return true;
}

// glibc's loader has added the bias to the addresses here.
static bool copy_dynamic(const struct image *image, const Elf64_Phdr *segment) {
  Elf64_Dyn entries[256];
  size_t count = (size_t)MIN(segment->p_filesz / sizeof *entries, ARRAY_SIZE(entries));
  if (!peek(image->tid, image->bias + segment->p_vaddr, entries, count * sizeof *entries))
    return false;
  for (size_t i = 0; i < count; i++)
    if (entries[i].d_tag == DT_DEBUG)
      entries[i].d_un.d_ptr = 0;
    else if (entries[i].d_un.d_ptr >= image->bias)
      entries[i].d_un.d_ptr -= image->bias;
  return put(image, entries, count * sizeof *entries, segment->p_offset);
}

struct loaded_source {
  struct elf_source source;
  uint32_t tid;
  uint64_t start;
};

// The headers lie in memory as they do in the file.
static ssize_t loaded_read(struct elf_source *source, void *out, size_t size, uint64_t offset) {
  const struct loaded_source *loaded = (struct loaded_source *)source;
  return tracee_read_some(loaded->tid, loaded->start + offset, out, size);
}

static int copy_from_memory(uint32_t tid, uint64_t start) {
  struct loaded_source loaded = {{loaded_read, file_serial_next()}, tid, start};
  AUTO_ELF_FILE struct elf_file *file = NULL;
  if (elf_file_open_source(&loaded.source, &file) < 0)
    return -ENOENT;
  Elf64_Ehdr header = file->header;
  AUTO_CLOSE int fd = memfd_create("rescued", MFD_CLOEXEC);
  struct image image = {tid, .fd = fd};
  uint64_t size = 0;
  bool is_whole = fd >= 0;
  for (size_t i = 0; is_whole && i < file->segment_count; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    if (segment->p_type == PT_LOAD && !size)
      image.bias = start - (segment->p_vaddr - segment->p_offset);
    if (segment->p_type == PT_LOAD)
      size = MAX(size, segment->p_offset + segment->p_filesz);
    if (segment->p_type == PT_LOAD && !(segment->p_flags & PF_W))
      is_whole = copy_segment(&image, segment);
    if (segment->p_type == PT_DYNAMIC)
      is_whole = copy_dynamic(&image, segment);
  }
  header.e_shoff = header.e_shnum = header.e_shstrndx = 0;
  if (!is_whole || size > INT32_MAX || ftruncate(fd, (off_t)size) < 0 ||
      !put(&image, &header, sizeof header, 0))
    return -ENOENT;
  return fd_take(&fd);
}

int rescue_file(const struct fs_view *view, const struct proc_mapping *wanted) {
  AUTO_MAPS struct maps maps;
  maps_open(&maps, view->ids[0]);
  struct proc_mapping first = {0}, mapping;
  while (maps_next(&maps, &mapping) && mapping.start <= wanted->start) {
    if (mapping.device != wanted->device || mapping.inode != wanted->inode)
      continue;
    if (!mapping.offset)
      first = mapping;
    if (mapping.end <= wanted->start)
      continue;
    int fd = text_ends_with(mapping.path, " (deleted)") ? -ENOENT
                                                        : locate_mapped_file(view, &mapping, -1);
    return fd < 0 && first.inode ? copy_from_memory(view->ids[0], first.start) : fd;
  }
  return -ENOENT;
}
