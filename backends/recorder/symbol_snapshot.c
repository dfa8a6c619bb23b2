#include "backends/recorder/symbol_snapshot.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "elf/elf_file.h"
#include "modules/locate.h"
#include "proto/frame.h"
#include "proto/record.h"
#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum {
  SMALL_FILE_BYTES = 512 * KIB,
  PIECE_BYTES = 64 * KIB,
};

void symbol_snapshot_begin(struct buffer *out, const sonde_Module *description) {
  AUTO_BUFFER struct buffer encoded = {0};
  if (!message_append(&encoded, sonde_Module_fields, description) || encoded.failed)
    out->failed = true;
  blocks_append_header(out, BLOCKS_NAMES);
  blocks_append(out, 0, encoded.data, encoded.size);
}

void symbol_snapshot_plan_free(struct symbol_snapshot_plan *plan) {
  free(plan->ranges);
  free(plan->sections);
  *plan = (struct symbol_snapshot_plan){0};
}

static void plan_add(struct symbol_snapshot_plan *plan, uint64_t offset, uint64_t size,
                     uint64_t end) {
  if (offset >= end || !size)
    return;
  plan->ranges[plan->range_count++] =
      (struct symbol_snapshot_range){offset, MIN(size, end - offset)};
  plan->bytes += MIN(size, end - offset);
}

static const char *section_name(struct cursor names, const Elf64_Shdr *section) {
  cursor_take(&names, section->sh_name);
  return cursor_string(&names);
}

// A Go program that a C linker has linked has its table of functions among its relocated data.
static bool gives_names(const Elf64_Shdr *section, const char *name, bool is_go, bool is_small) {
  if (section->sh_flags & SHF_EXECINSTR)
    return text_starts_with(name, ".plt") || strcmp(name, ".iplt") == 0;
  if (section->sh_type != SHT_PROGBITS)
    return section->sh_type != SHT_NOBITS;
  return text_starts_with(name, ".eh_frame") || text_starts_with(name, ".gnu_debug") ||
         text_starts_with(name, ".go") || (is_go && text_starts_with(name, ".data.rel.ro")) ||
         (is_small && (text_starts_with(name, ".debug_") || text_starts_with(name, ".zdebug_")));
}

// False for a file that has no usable section headers.
static bool plan_sections(struct symbol_snapshot_plan *plan, uint64_t size) {
  Elf64_Ehdr header;
  if (file_read_at(plan->fd, &header, sizeof header, 0) < 0 ||
      memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
      header.e_shentsize != sizeof(Elf64_Shdr) || header.e_shstrndx >= header.e_shnum ||
      header.e_shnum > LIMIT_ELF_SECTION_COUNT)
    return false;
  AUTO_FREE Elf64_Shdr *sections = malloc(header.e_shnum * sizeof *sections);
  if (!sections ||
      file_read_at(plan->fd, sections, header.e_shnum * sizeof *sections, header.e_shoff) < 0)
    return false;
  size_t text_size = MIN(sections[header.e_shstrndx].sh_size, LIMIT_ELF_SECTION_NAMES_BYTES);
  AUTO_FREE char *text = malloc(text_size + 1);
  if (!text || file_read_at(plan->fd, text, text_size, sections[header.e_shstrndx].sh_offset) < 0 ||
      !(plan->ranges = calloc(header.e_shnum + 2U, sizeof *plan->ranges)))
    return false;

  struct cursor names = cursor_make(text, text_size);
  bool is_go = false;
  for (size_t i = 0; i < header.e_shnum; i++)
    is_go |= strcmp(section_name(names, &sections[i]), ".go.buildinfo") == 0;
  plan_add(plan, 0, sizeof header, size);
  plan_add(plan, header.e_phoff, (uint64_t)header.e_phnum * header.e_phentsize, size);
  for (Elf64_Shdr *section = sections + 1; section < sections + header.e_shnum; section++)
    if (gives_names(section, section_name(names, section), is_go, size <= SMALL_FILE_BYTES))
      plan_add(plan, section->sh_offset, section->sh_size, size);
    else
      section->sh_type = SHT_NOBITS;
  plan->sections = sections;
  plan->section_count = header.e_shnum;
  plan->sections_offset = header.e_shoff;
  plan->bytes += header.e_shnum * (sizeof *sections + BLOCK_HEADER_BYTES);
  sections = NULL;
  return true;
}

int symbol_snapshot_plan(struct symbol_snapshot_plan *plan, int fd, const sonde_Module *description,
                         bool is_debug_file, uint64_t offset) {
  *plan = (struct symbol_snapshot_plan){.fd = fd};
  uint64_t size = is_debug_file ? description->debug_size : description->size;
  // A debug link has the checksum of the whole debug file, and the vDSO's code gives it names.
  bool stays_whole = description->kind != sonde_ModuleKind_MODULE_FILE ||
                     description->path[0] == '[' || (is_debug_file && size <= SMALL_FILE_BYTES);
  if (!stays_whole && plan_sections(plan, size))
    return 0;
  if (!(plan->ranges = calloc(1, sizeof *plan->ranges)))
    return -ENOMEM;
  plan_add(plan, offset, size, size);
  return 0;
}

// The ranges go last to first, and the section headers after them, over any that overlap.
int symbol_snapshot_next(struct symbol_snapshot_plan *plan, struct buffer *out) {
  if (plan->range_count) {
    struct symbol_snapshot_range *range = &plan->ranges[plan->range_count - 1];
    size_t size = (size_t)MIN(range->size, PIECE_BYTES);
    AUTO_FREE uint8_t *piece = malloc(size);
    int result = piece ? file_read_at(plan->fd, piece, size, range->offset) : -ENOMEM;
    if (result < 0)
      return result;
    blocks_append(out, range->offset, piece, size);
    range->offset += size;
    range->size -= size;
    plan->range_count -= !range->size;
  } else if (plan->section_count) {
    blocks_append(out, plan->sections_offset, plan->sections,
                  plan->section_count * sizeof *plan->sections);
    plan->section_count = 0;
  } else {
    return 0;
  }
  return out->failed ? -ENOMEM : 1;
}

// A device's number can change with a reboot.
int symbol_snapshot_open_original(const sonde_Module *description) {
  AUTO_CLOSE int root_fd = locate_root(&(struct viewpoint){0});
  AUTO_CLOSE int fd =
      description->path[0] == '/' ? locate_file(root_fd, description->path, false) : -1;
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0 || status.st_ino != description->inode)
    return -ENOENT;
  bool is_the_same = description->kind == sonde_ModuleKind_MODULE_JIT
                         ? (uint64_t)status.st_size >= description->size
                         : (uint64_t)status.st_size == description->size &&
                               timespec_ns(status.st_mtim) == description->modified_ns;
  return is_the_same ? fd_take(&fd) : -ENOENT;
}

bool symbol_snapshot_describe(struct cursor *snapshot, sonde_Module *description) {
  struct block block;
  return blocks_read_header(snapshot, BLOCKS_NAMES) == 0 && blocks_read(snapshot, &block) &&
         record_decode(block.payload, sonde_Module_fields, description);
}

int symbol_snapshot_open(struct cursor snapshot, bool is_debug_file, sonde_Module *description) {
  if (!symbol_snapshot_describe(&snapshot, description))
    return -ENOENT;
  bool is_file = description->kind == sonde_ModuleKind_MODULE_FILE;
  AUTO_CLOSE int fd = is_file && !is_debug_file ? symbol_snapshot_open_original(description) : -1;
  if (fd >= 0 || !cursor_left(&snapshot))
    return fd >= 0 ? fd_take(&fd) : -ENOENT;
  uint64_t size = is_debug_file ? description->debug_size : description->size;
  fd = memfd_create("snapshot", MFD_CLOEXEC);
  if (fd < 0 || (is_file && ftruncate(fd, (off_t)size) < 0))
    return -errno;
  for (struct block block; blocks_read(&snapshot, &block);)
    if (pwrite(fd, block.payload.at, cursor_left(&block.payload), (off_t)block.tag) < 0)
      return -errno;
  // Only a perf map is added to, and so only one can be of use with its end torn off.
  return is_file && cursor_left(&snapshot) ? -ENOENT : fd_take(&fd);
}
