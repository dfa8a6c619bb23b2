#include "elf/elf_file.h"

#include "base/file.h"
#include <elf.h>
#include <errno.h>
#include <limits.h>

// Limit: program headers. Past it: the file counts as malformed.
#define LIMIT_ELF_SEGMENT_COUNT 1024U
// Limit: note segments searched. Past it: the file has no build id.
#define LIMIT_ELF_NOTE_COUNT 16U
// Limit: the part of each that is searched. Past it: the file has no build id.
#define LIMIT_ELF_NOTE_BYTES (4 * KIB)

struct elf_file {
  struct file_range bytes;
  Elf64_Ehdr header;
  uint8_t build_id[ELF_BUILD_ID_MAX_BYTES];
  size_t build_id_size;
  Elf64_Phdr segments[];
};

static int read_structure(int fd, void *out, size_t size, uint64_t offset) {
  int result = file_read_at(fd, out, size, offset);
  return result == -ENODATA ? -EBADMSG : result;
}

// A part that the file is too short for keeps its size, so that reading it fails and is reported.
static struct elf_part part_make(const struct elf_file *file, uint64_t offset, uint64_t size,
                                 uint64_t address) {
  struct elf_part part = {.bytes = file->bytes, .address = address};
  part.bytes.offset = MIN(offset, (uint64_t)INT64_MAX / 2);
  part.bytes.size = MIN(size, (uint64_t)INT64_MAX / 2);
  return part;
}

static struct cursor part_read_start(const struct elf_part *part, void *out, size_t out_size) {
  size_t size = MIN(out_size, part->bytes.size);
  bool is_read = file_read_at(part->bytes.fd, out, size, part->bytes.offset) == 0;
  return cursor_make(out, is_read ? size : 0);
}

static void find_build_id(struct elf_file *file, const struct elf_part *part, size_t alignment) {
  uint8_t bytes[LIMIT_ELF_NOTE_BYTES];
  struct cursor notes = part_read_start(part, bytes, sizeof bytes);
  while (cursor_left(&notes)) {
    uint32_t name_size = cursor_u32(&notes), size = cursor_u32(&notes), type = cursor_u32(&notes);
    const uint8_t *name = cursor_take(&notes, name_size);
    cursor_take(&notes, (size_t)(bytes - notes.at) % alignment);
    const uint8_t *value = cursor_take(&notes, size);
    if (name && value && type == NT_GNU_BUILD_ID && name_size == 4 && memcmp(name, "GNU", 4) == 0 &&
        size <= sizeof file->build_id) {
      memcpy(file->build_id, value, size);
      file->build_id_size = size;
      return;
    }
    cursor_take(&notes, (size_t)(bytes - notes.at) % alignment);
  }
}

static void load_build_id(struct elf_file *file) {
  size_t searched = 0;
  for (size_t i = 0; i < file->header.e_phnum && !file->build_id_size; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    if (segment->p_type != PT_NOTE || searched++ >= LIMIT_ELF_NOTE_COUNT)
      continue;
    struct elf_part notes = part_make(file, segment->p_offset, segment->p_filesz, 0);
    find_build_id(file, &notes, segment->p_align == 8 ? 8 : 4);
  }
  if (file->build_id_size)
    return;
  // Go's linker leaves this note out of the note segment.
  struct elf_part notes;
  elf_file_sections(file, (const char *[]){".note.gnu.build-id"}, 1, &notes);
  find_build_id(file, &notes, 4);
}

static int read_header(int fd, Elf64_Ehdr *header) {
  memset(header, 0, sizeof *header);
  ssize_t got = TEMP_FAILURE_RETRY(pread(fd, header, sizeof *header, 0));
  if (got < 0)
    return -errno;
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
    return -ENOEXEC;
  if (header->e_ident[EI_CLASS] == ELFCLASS32 || header->e_ident[EI_DATA] == ELFDATA2MSB)
    return -ENOTSUP;
  if (got != sizeof *header || header->e_ident[EI_CLASS] != ELFCLASS64 ||
      header->e_phnum > LIMIT_ELF_SEGMENT_COUNT ||
      (header->e_phnum && header->e_phentsize != sizeof(Elf64_Phdr)))
    return -EBADMSG;
  return 0;
}

int elf_file_open(int fd, struct elf_file **file) {
  *file = NULL;
  Elf64_Ehdr header;
  int result = read_header(fd, &header);
  if (result < 0)
    return result;
  size_t segments_size = header.e_phnum * sizeof(Elf64_Phdr);
  struct elf_file *opened = calloc(1, sizeof *opened + segments_size);
  if (!opened)
    return -ENOMEM;
  opened->bytes = (struct file_range){.fd = fd, .serial = file_serial_next()};
  opened->header = header;
  result = read_structure(fd, opened->segments, segments_size, header.e_phoff);
  if (result < 0) {
    free(opened);
    return result;
  }
  load_build_id(opened);
  *file = opened;
  return 0;
}

void elf_file_free(struct elf_file *file) {
  free(file);
}

size_t elf_file_build_id(const struct elf_file *file, const uint8_t **bytes) {
  *bytes = file->build_id;
  return file->build_id_size;
}

bool elf_file_debug_link(const struct elf_file *file, char *name, size_t name_size) {
  struct elf_part section;
  elf_file_sections(file, (const char *[]){".gnu_debuglink"}, 1, &section);
  char bytes[NAME_MAX + 1];
  struct cursor contents = part_read_start(&section, bytes, sizeof bytes);
  const char *link = cursor_string(&contents);
  size_t size = strlen(link) + 1;
  if (size == 1 || size > name_size || strchr(link, '/') || strcmp(link, ".") == 0 ||
      strcmp(link, "..") == 0)
    return false;
  memcpy(name, link, size);
  return true;
}

static bool segment_is_code(const Elf64_Phdr *segment) {
  return segment->p_type == PT_LOAD && (segment->p_flags & PF_X);
}

bool elf_file_bias(const struct elf_file *file, uint64_t start, uint64_t size, uint64_t offset,
                   uint64_t *bias) {
  // Segments can share a page of the file, each with its own distance from offset to address.
  // Prefer code, then a segment for which the loader would make just this mapping, then the one
  // that fills most of it.
  uint64_t page_mask = (uint64_t)getpagesize() - 1, best = 0;
  for (size_t i = 0; i < file->header.e_phnum; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    uint64_t segment_end = segment->p_offset + segment->p_filesz;
    uint64_t low = MAX(offset, segment->p_offset), high = MIN(offset + size, segment_end);
    if (segment->p_type != PT_LOAD || low >= high)
      continue;
    bool is_exact = (segment->p_offset & ~page_mask) == offset &&
                    ((segment_end + page_mask) & ~page_mask) == offset + size;
    uint64_t candidate = start - offset + segment->p_offset - segment->p_vaddr;
    bool is_in_place = file->header.e_type == ET_EXEC && candidate == 0;
    uint64_t score = (uint64_t)is_in_place << 62 | (uint64_t)segment_is_code(segment) << 61 |
                     (uint64_t)is_exact << 60 | MIN(high - low, UINT32_MAX);
    if (score > best) {
      best = score;
      *bias = candidate;
    }
  }
  return best != 0;
}

uint16_t elf_file_machine(const struct elf_file *file) {
  return file->header.e_machine;
}

uint64_t elf_file_entry(const struct elf_file *file) {
  return file->header.e_entry;
}

bool elf_file_is_program(const struct elf_file *file) {
  struct elf_part interpreter;
  return file->header.e_type == ET_EXEC || elf_file_segment(file, PT_INTERP, &interpreter);
}

bool elf_file_code_range(const struct elf_file *file, uint64_t *start, uint64_t *end) {
  *start = UINT64_MAX;
  *end = 0;
  for (size_t i = 0; i < file->header.e_phnum; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    if (!segment_is_code(segment))
      continue;
    *start = MIN(*start, segment->p_vaddr);
    *end = MAX(*end, segment->p_vaddr + segment->p_memsz);
  }
  return *start < *end;
}

bool elf_file_part_at(const struct elf_file *file, uint64_t address, struct elf_part *part) {
  for (size_t i = 0; i < file->header.e_phnum; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    uint64_t skipped = address - segment->p_vaddr;
    if (segment->p_type == PT_LOAD && skipped < segment->p_filesz) {
      *part = part_make(file, segment->p_offset + skipped, segment->p_filesz - skipped, address);
      return true;
    }
  }
  return false;
}

bool elf_file_segment(const struct elf_file *file, uint32_t type, struct elf_part *part) {
  for (size_t i = 0; i < file->header.e_phnum; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    if (segment->p_type == type) {
      *part = part_make(file, segment->p_offset, segment->p_filesz, segment->p_vaddr);
      return true;
    }
  }
  return false;
}

static bool read_sections(const struct elf_file *file, uint64_t first, uint64_t count,
                          Elf64_Shdr *out) {
  return file_read_at(file->bytes.fd, out, count * sizeof *out,
                      file->header.e_shoff + first * sizeof *out) == 0;
}

int elf_file_sections(const struct elf_file *file, const char *const *names, size_t count,
                      struct elf_part *parts) {
  memset(parts, 0, count * sizeof *parts);
  const Elf64_Ehdr *header = &file->header;
  Elf64_Shdr first, strings;
  if (!header->e_shoff || header->e_shentsize != sizeof first || !read_sections(file, 0, 1, &first))
    return 0;
  // Numbers too large for the file header are kept in the first section header.
  uint64_t section_count =
      MIN(header->e_shnum ? header->e_shnum : first.sh_size, LIMIT_ELF_SECTION_COUNT);
  uint32_t strings_index = header->e_shstrndx == SHN_XINDEX ? first.sh_link : header->e_shstrndx;
  if (!section_count || !read_sections(file, strings_index, 1, &strings) || !strings.sh_size)
    return 0;
  size_t text_size = MIN(strings.sh_size, LIMIT_ELF_SECTION_NAMES_BYTES);
  AUTO_FREE Elf64_Shdr *sections = malloc(section_count * sizeof *sections);
  AUTO_FREE char *text = malloc(text_size);
  if (!sections || !text)
    return -ENOMEM;
  if (!read_sections(file, 0, section_count, sections) ||
      file_read_at(file->bytes.fd, text, text_size, strings.sh_offset) < 0)
    return 0;
  for (const Elf64_Shdr *section = sections; section < sections + section_count; section++) {
    struct cursor cursor = cursor_make(text, text_size);
    cursor_take(&cursor, section->sh_name);
    const char *name = cursor_string(&cursor);
    for (size_t i = 0; i < count; i++) {
      if (section->sh_type == SHT_NOBITS || parts[i].bytes.size || strcmp(name, names[i]) != 0)
        continue;
      parts[i] = part_make(file, section->sh_offset, section->sh_size, section->sh_addr);
      parts[i].is_compressed = section->sh_flags & SHF_COMPRESSED;
    }
  }
  return 0;
}
