#include "backends/recorder/symbol_snapshot.h"

#include "base/text.h"
#include "elf/elf_file.h"
#include "proto/frame.h"
#include "proto/record.h"
#include <errno.h>
#include <sys/mman.h>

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
  AUTO_ELF_FILE struct elf_file *file = NULL;
  if (elf_file_open_source(plan->source, &file) < 0 || !file->section_count ||
      file->section_count != file->header.e_shnum ||
      file->header.e_shentsize != sizeof *file->sections)
    return false;
  Elf64_Ehdr header = file->header;
  AUTO_FREE Elf64_Shdr *sections = malloc(header.e_shnum * sizeof *sections);
  if (!sections || !(plan->ranges = calloc(header.e_shnum + 2U, sizeof *plan->ranges)))
    return false;
  memcpy(sections, file->sections, header.e_shnum * sizeof *sections);

  bool is_go = elf_file_section(file, ".go.buildinfo");
  plan_add(plan, 0, sizeof header, size);
  plan_add(plan, header.e_phoff, (uint64_t)header.e_phnum * header.e_phentsize, size);
  for (Elf64_Shdr *section = sections + 1; section < sections + header.e_shnum; section++)
    if (gives_names(section, elf_file_section_name(file, section), is_go, size <= SMALL_FILE_BYTES))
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

int symbol_snapshot_plan(struct symbol_snapshot_plan *plan, struct elf_source *source,
                         const sonde_Module *description, bool is_debug_file, uint64_t offset) {
  *plan = (struct symbol_snapshot_plan){source};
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
    struct file_range bytes = {plan->source, range->offset, size};
    int result = piece ? file_range_read(&bytes, 0, piece, size) : -ENOMEM;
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

bool symbol_snapshot_describe(struct cursor *snapshot, sonde_Module *description) {
  struct block block;
  return blocks_read_header(snapshot, BLOCKS_NAMES) == 0 && blocks_read(snapshot, &block) &&
         record_decode(block.payload, sonde_Module_fields, description);
}

int symbol_snapshot_open(struct cursor snapshot, bool is_debug_file, sonde_Module *description) {
  if (!symbol_snapshot_describe(&snapshot, description))
    return -ENOENT;
  bool is_file = description->kind == sonde_ModuleKind_MODULE_FILE;
  if (!cursor_left(&snapshot))
    return -ENOENT;
  uint64_t size = is_debug_file ? description->debug_size : description->size;
  AUTO_CLOSE int fd = memfd_create("snapshot", MFD_CLOEXEC);
  if (fd < 0 || (is_file && ftruncate(fd, (off_t)size) < 0))
    return -errno;
  for (struct block block; blocks_read(&snapshot, &block);)
    if (pwrite(fd, block.payload.at, cursor_left(&block.payload), (off_t)block.tag) < 0)
      return -errno;
  // Only a perf map is added to, and so only one can be of use with its end torn off.
  return is_file && cursor_left(&snapshot) ? -ENOENT : fd_take(&fd);
}
