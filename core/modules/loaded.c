#include "modules/loaded.h"

#include "base/file.h"
#include "elf/elf_file.h"
#include "process/tracee.h"
#include <fcntl.h>
#include <stdio.h>

enum {
  PIECE_BYTES = KIB,
  CODE_PIECES = 16,
  DYNAMIC_ENTRIES = 128,
};

enum verdict {
  VERDICT_SAME,
  VERDICT_DIFFERENT,
  VERDICT_OPEN,       // nothing differs, and nothing proves that it is the same
  VERDICT_UNREADABLE, // as when the process is gone
};

static enum verdict compare_bytes(uint32_t tid, uint64_t address, int fd, uint64_t offset,
                                  uint64_t size) {
  uint8_t loaded[PIECE_BYTES], stored[PIECE_BYTES];
  size = MIN(size, sizeof loaded);
  if (tracee_read_some(tid, address, loaded, size) != (ssize_t)size ||
      file_read_at(fd, stored, size, offset) < 0)
    return VERDICT_UNREADABLE;
  return memcmp(loaded, stored, size) == 0 ? VERDICT_SAME : VERDICT_DIFFERENT;
}

// A process sees a rewrite in all the pages that it has not written to. But glibc's loader writes
// to the dynamic section, and that page either keeps the old file's values or, if the file was
// emptied first, loses what the loader added to them.
static enum verdict compare_dynamic(uint32_t tid, int fd, const Elf64_Phdr *segment,
                                    uint64_t bias) {
  Elf64_Dyn loaded[DYNAMIC_ENTRIES], stored[DYNAMIC_ENTRIES];
  size_t count = (size_t)MIN(segment->p_filesz / sizeof *loaded, ARRAY_SIZE(loaded));
  size_t size = count * sizeof *loaded;
  if (tracee_read_some(tid, bias + segment->p_vaddr, loaded, size) != (ssize_t)size ||
      file_read_at(fd, stored, size, segment->p_offset) < 0)
    return VERDICT_UNREADABLE;
  enum verdict verdict = VERDICT_OPEN;
  for (size_t i = 0; i < count; i++) {
    uint64_t added = loaded[i].d_un.d_val - stored[i].d_un.d_val;
    if (loaded[i].d_tag != stored[i].d_tag ||
        (added && added != bias && loaded[i].d_tag != DT_DEBUG))
      return VERDICT_DIFFERENT;
    if (added && added == bias)
      verdict = VERDICT_SAME;
  }
  return verdict;
}

static enum verdict compare_image(uint32_t tid, const struct proc_mapping *mapping, int fd,
                                  const struct elf_file *elf) {
  uint64_t bias;
  if (!elf_file_bias(elf, mapping->start, mapping->end - mapping->start, mapping->offset, &bias))
    return VERDICT_OPEN;
  // On an overlay a rewrite goes to a copy, and the process keeps all of the old file.
  const Elf64_Phdr *first = elf_file_segment(elf, PT_LOAD);
  enum verdict verdict =
      first && !(first->p_flags & PF_W)
          ? compare_bytes(tid, bias + first->p_vaddr, fd, first->p_offset, first->p_filesz)
          : VERDICT_SAME;
  const Elf64_Phdr *dynamic = elf_file_segment(elf, PT_DYNAMIC);
  return verdict != VERDICT_SAME ? verdict
         : dynamic               ? compare_dynamic(tid, fd, dynamic, bias)
                                 : VERDICT_OPEN;
}

// The kernel lets nobody write to a program that is running.
static bool is_running_program(uint32_t tid, const struct file_identity *identity) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/exe", tid);
  AUTO_CLOSE int fd = open(path, O_PATH | O_CLOEXEC);
  struct file_identity program;
  return fd >= 0 && identity_read_cached(fd, &program) == 0 && program.device == identity->device &&
         program.inode == identity->inode;
}

bool loaded_matches_file(const struct fs_view *view, const struct proc_mapping *mapping, int fd,
                         const struct file_identity *identity, uint64_t since_unix_ns,
                         bool is_time_known) {
  if (is_running_program(view->ids[0], identity))
    return true;
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  int result = elf_file_open(fd, &elf);
  // A JIT compiler keeps writing to its cache, but one who copies over a library first empties it.
  if (result == -ENOEXEC && identity->size >= SELFMAG)
    return true;
  enum verdict verdict = result < 0 ? VERDICT_OPEN : compare_image(view->ids[0], mapping, fd, elf);
  if (verdict == VERDICT_SAME || verdict == VERDICT_DIFFERENT)
    return verdict == VERDICT_SAME;
  return !is_time_known || (verdict == VERDICT_OPEN && identity->modified_ns <= since_unix_ns);
}

// Not all: probes, breakpoints and patches change a few bytes.
static bool most_code_matches(uint32_t tid, uint64_t start, uint64_t end, int fd, uint64_t offset) {
  uint64_t step = MAX((end - start) / CODE_PIECES, (uint64_t)PIECE_BYTES / CODE_PIECES);
  unsigned count = 0, same = 0;
  for (uint64_t at = 0; at < end - start; at += step, count++)
    same += compare_bytes(tid, start + at, fd, offset + at, MIN(step, end - start - at)) ==
            VERDICT_SAME;
  return 4 * same >= 3 * count;
}

static bool find_with_bias(uint32_t tid, const struct proc_mapping *copy, int fd,
                           const struct elf_file *elf, uint64_t bias,
                           struct proc_mapping *original) {
  uint64_t page_mask = (uint64_t)getpagesize() - 1;
  for (const Elf64_Phdr *code = elf->segments; code < elf->segments + elf->segment_count; code++) {
    uint64_t address = bias + code->p_vaddr;
    uint64_t start = MAX(copy->start, address), end = MIN(copy->end, address + code->p_filesz);
    uint64_t offset = code->p_offset + (start - address);
    if (code->p_type != PT_LOAD || !(code->p_flags & PF_X) || start >= end ||
        !most_code_matches(tid, start, end, fd, offset))
      continue;
    original->start = start & ~page_mask;
    original->end = (end + page_mask) & ~page_mask;
    original->offset = offset - (start & page_mask);
    return true;
  }
  return false;
}

bool loaded_find_moved_code(const struct fs_view *view, const struct proc_mapping *copy,
                            const struct proc_mapping *anchor, struct proc_mapping *original) {
  AUTO_CLOSE int fd = locate_mapped_file(view, anchor, -1);
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  if (fd < 0 || elf_file_open(fd, &elf) < 0)
    return false;
  *original = *anchor;
  original->executable = true;
  uint64_t page_mask = (uint64_t)getpagesize() - 1;
  // Segments can share a page of the file, so the anchor may be of any of them.
  for (const Elf64_Phdr *own = elf->segments; own < elf->segments + elf->segment_count; own++)
    if (own->p_type == PT_LOAD && (own->p_offset & ~page_mask) <= anchor->offset &&
        anchor->offset < own->p_offset + own->p_filesz &&
        find_with_bias(view->ids[0], copy, fd, elf,
                       anchor->start - anchor->offset - (own->p_vaddr - own->p_offset), original))
      return true;
  return false;
}
