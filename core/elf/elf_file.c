#include "elf/elf_file.h"

#include <errno.h>
#include <limits.h>

// Limit: program headers. Past it: the file counts as malformed.
#define LIMIT_ELF_SEGMENT_COUNT 1024U
// Limit: note segments searched. Past it: the file has no build id.
#define LIMIT_ELF_NOTE_COUNT 16U
// Limit: the part of each that is searched. Past it: the file has no build id.
#define LIMIT_ELF_NOTE_BYTES (4 * KIB)

// Limit: the part of `PT_DYNAMIC` that is read. Past it: later entries are not found.
#define LIMIT_ELF_DYNAMIC_BYTES (16 * KIB)

static struct elf_part part_make(const struct elf_file *file, uint64_t offset, uint64_t size,
                                 uint64_t address) {
  uint64_t most = INT64_MAX / 2;
  return (struct elf_part){{file->source, MIN(offset, most), MIN(size, most)}, address};
}

struct elf_part elf_segment_part(const struct elf_file *file, const Elf64_Phdr *segment) {
  return segment ? part_make(file, segment->p_offset, segment->p_filesz, segment->p_vaddr)
                 : (struct elf_part){0};
}

struct elf_part elf_section_part(const struct elf_file *file, const Elf64_Shdr *section) {
  return section && section->sh_type != SHT_NOBITS
             ? part_make(file, section->sh_offset, section->sh_size, section->sh_addr)
             : (struct elf_part){0};
}

const Elf64_Phdr *elf_file_segment(const struct elf_file *file, uint32_t type) {
  for (size_t i = 0; file && i < file->segment_count; i++)
    if (file->segments[i].p_type == type && file->segments[i].p_filesz)
      return &file->segments[i];
  return NULL;
}

const char *elf_file_section_name(const struct elf_file *file, const Elf64_Shdr *section) {
  return section->sh_name < file->section_names_size ? file->section_names + section->sh_name : "";
}

const Elf64_Shdr *elf_file_section(const struct elf_file *file, const char *name) {
  for (size_t i = 0; file && i < file->section_count; i++) {
    const Elf64_Shdr *section = &file->sections[i];
    if (section->sh_type != SHT_NOBITS && section->sh_size &&
        strcmp(elf_file_section_name(file, section), name) == 0)
      return section;
  }
  return NULL;
}

const Elf64_Shdr *elf_file_section_of_type(const struct elf_file *file, uint32_t type) {
  for (size_t i = 0; file && i < file->section_count; i++)
    if (file->sections[i].sh_type == type && file->sections[i].sh_size)
      return &file->sections[i];
  return NULL;
}

static struct cursor part_read_start(const struct elf_part *part, void *out, size_t out_size) {
  size_t size = MIN(out_size, part->bytes.size);
  bool is_read = file_range_read(&part->bytes, 0, out, size) == 0;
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

// Go's linker leaves its note out of the segments, and those of a separate debug file can describe
// the original's layout.
static void read_build_id(struct elf_file *file) {
  struct elf_part notes = elf_section_part(file, elf_file_section(file, ".note.gnu.build-id"));
  find_build_id(file, &notes, 4);
  size_t searched = 0;
  for (size_t i = 0; i < file->segment_count && !file->build_id_size; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    if (segment->p_type != PT_NOTE || searched++ >= LIMIT_ELF_NOTE_COUNT)
      continue;
    notes = elf_segment_part(file, segment);
    find_build_id(file, &notes, segment->p_align == 8 ? 8 : 4);
  }
}

static int read_header(struct elf_file *file, bool takes_32_bit) {
  Elf64_Ehdr *header = &file->header;
  ssize_t got = elf_source_read(file->source, header, sizeof *header, 0);
  if (got < 0)
    return (int)got;
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
    return -ENOEXEC;
  bool is_narrow = header->e_ident[EI_CLASS] == ELFCLASS32;
  if ((is_narrow && !takes_32_bit) || header->e_ident[EI_DATA] == ELFDATA2MSB)
    return -ENOTSUP;
  if (got != sizeof *header || (!is_narrow && header->e_ident[EI_CLASS] != ELFCLASS64))
    return -EBADMSG;
  file->word_bytes = is_narrow ? 4 : 8;
  if (is_narrow) {
    Elf32_Ehdr narrow;
    memcpy(&narrow, header, sizeof narrow);
    header->e_entry = narrow.e_entry;
    header->e_phoff = narrow.e_phoff;
    header->e_shoff = narrow.e_shoff;
    memcpy(&header->e_flags, (const char *)&narrow + offsetof(Elf32_Ehdr, e_flags),
           sizeof narrow - offsetof(Elf32_Ehdr, e_flags));
  }
  return 0;
}

static int read_at(const struct elf_file *file, uint64_t offset, void *out, size_t size) {
  struct elf_part part = part_make(file, offset, size, 0);
  return file_range_read(&part.bytes, 0, out, size);
}

// Narrow entries are widened in place, from the last to the first.
static int read_segments(struct elf_file *file) {
  const Elf64_Ehdr *header = &file->header;
  size_t count = header->e_phnum;
  size_t size = file->word_bytes == 8 ? sizeof(Elf64_Phdr) : sizeof(Elf32_Phdr);
  if (count > LIMIT_ELF_SEGMENT_COUNT || (count && header->e_phentsize != size))
    return -EBADMSG;
  file->segments = calloc(count + 1, sizeof *file->segments);
  if (!file->segments)
    return -ENOMEM;
  int result = read_at(file, header->e_phoff, file->segments, count * size);
  for (size_t i = count; file->word_bytes == 4 && i-- > 0;) {
    Elf32_Phdr from;
    memcpy(&from, (const char *)file->segments + i * size, sizeof from);
    file->segments[i] = (Elf64_Phdr){from.p_type,  from.p_flags,  from.p_offset, from.p_vaddr,
                                     from.p_paddr, from.p_filesz, from.p_memsz,  from.p_align};
  }
  file->segment_count = count;
  return result;
}

static int read_section_headers(const struct elf_file *file, size_t first, size_t count,
                                Elf64_Shdr *out) {
  size_t size = file->word_bytes == 8 ? sizeof(Elf64_Shdr) : sizeof(Elf32_Shdr);
  int result = file->header.e_shentsize == size
                   ? read_at(file, file->header.e_shoff + first * size, out, count * size)
                   : -EBADMSG;
  for (size_t i = count; result == 0 && file->word_bytes == 4 && i-- > 0;) {
    Elf32_Shdr from;
    memcpy(&from, (const char *)out + i * size, sizeof from);
    out[i] =
        (Elf64_Shdr){from.sh_name, from.sh_type, from.sh_flags, from.sh_addr,      from.sh_offset,
                     from.sh_size, from.sh_link, from.sh_info,  from.sh_addralign, from.sh_entsize};
  }
  return result;
}

static int read_sections(struct elf_file *file) {
  const Elf64_Ehdr *header = &file->header;
  // Numbers too large for the file header are kept in the first section header.
  Elf64_Shdr first = {.sh_size = header->e_shnum, .sh_link = header->e_shstrndx}, names = {0};
  bool is_extended = !header->e_shnum || header->e_shstrndx == SHN_XINDEX;
  int result = header->e_shoff && is_extended ? read_section_headers(file, 0, 1, &first) : 0;
  uint64_t total = header->e_shnum ? header->e_shnum : first.sh_size;
  size_t count = MIN(total, LIMIT_ELF_SECTION_COUNT);
  size_t names_index = header->e_shstrndx == SHN_XINDEX ? first.sh_link : header->e_shstrndx;
  if (result < 0 || !header->e_shoff || !count)
    return result;
  file->sections = calloc(count, sizeof *file->sections);
  if (!file->sections)
    return -ENOMEM;
  result = names_index < total ? read_section_headers(file, 0, count, file->sections) : -EBADMSG;
  if (names_index < count)
    names = file->sections[names_index];
  else if (result == 0)
    result = read_section_headers(file, names_index, 1, &names);
  if (result < 0)
    return result;
  size_t size = MIN(names.sh_size, LIMIT_ELF_SECTION_NAMES_BYTES);
  file->section_names = calloc(size + 1, 1);
  result =
      file->section_names ? read_at(file, names.sh_offset, file->section_names, size) : -ENOMEM;
  file->section_names_size = result == 0 ? size : 0;
  file->section_count = result == 0 ? count : 0;
  return result;
}

// A NULL source stands for `fd`.
static int open_file(struct elf_source *source, int fd, bool takes_32_bit, struct elf_file **out) {
  *out = NULL;
  AUTO_ELF_FILE struct elf_file *file = calloc(1, sizeof *file);
  if (!file)
    return -ENOMEM;
  file->own_source = fd_source_make(fd);
  file->source = source ? source : &file->own_source.source;
  file->source->would_wait = false;
  int result = read_header(file, takes_32_bit);
  if (result == 0)
    result = read_segments(file);
  if (result < 0)
    return result;
  file->section_error = read_sections(file);
  read_build_id(file);
  if (file->source->would_wait)
    return -EAGAIN;
  *out = file;
  file = NULL;
  return 0;
}

int elf_file_open(int fd, struct elf_file **file) {
  return open_file(NULL, fd, false, file);
}

int elf_file_open_source(struct elf_source *source, struct elf_file **file) {
  return open_file(source, -1, false, file);
}

int elf_file_open_any(struct elf_source *source, struct elf_file **file) {
  return open_file(source, -1, true, file);
}

void elf_file_free(struct elf_file *file) {
  if (!file)
    return;
  free(file->segments);
  free(file->sections);
  free(file->section_names);
  free(file);
}

bool elf_file_debug_link(const struct elf_file *file, char *name, size_t name_size) {
  struct elf_part section = elf_section_part(file, elf_file_section(file, ".gnu_debuglink"));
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
  for (size_t i = 0; i < file->segment_count; i++) {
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

bool elf_file_is_program(const struct elf_file *file) {
  return file->header.e_type == ET_EXEC || elf_file_segment(file, PT_INTERP);
}

bool elf_file_is_whole(const struct elf_file *file, uint64_t size) {
  for (size_t i = 0; i < file->segment_count; i++)
    if (file->segments[i].p_offset > size ||
        file->segments[i].p_filesz > size - file->segments[i].p_offset)
      return false;
  return true;
}

bool elf_file_code_range(const struct elf_file *file, uint64_t *start, uint64_t *end) {
  *start = UINT64_MAX;
  *end = 0;
  for (size_t i = 0; i < file->segment_count; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    if (!segment_is_code(segment))
      continue;
    *start = MIN(*start, segment->p_vaddr);
    *end = MAX(*end, segment->p_vaddr + segment->p_memsz);
  }
  return *start < *end;
}

bool elf_file_part_at(const struct elf_file *file, uint64_t address, struct elf_part *part) {
  for (size_t i = 0; i < file->segment_count; i++) {
    const Elf64_Phdr *segment = &file->segments[i];
    uint64_t skipped = address - segment->p_vaddr;
    if (segment->p_type == PT_LOAD && skipped < segment->p_filesz) {
      *part = part_make(file, segment->p_offset + skipped, segment->p_filesz - skipped, address);
      return true;
    }
  }
  return false;
}

int elf_file_dynamic_values(const struct elf_file *file, const uint64_t *tags, size_t count,
                            uint64_t *values) {
  memset(values, 0, count * sizeof *values);
  struct elf_part part = elf_segment_part(file, elf_file_segment(file, PT_DYNAMIC));
  uint8_t bytes[LIMIT_ELF_DYNAMIC_BYTES];
  size_t size = MIN(sizeof bytes, part.bytes.size);
  int result = file_range_read(&part.bytes, 0, bytes, size);
  struct cursor entries = cursor_make(bytes, result == 0 ? size : 0);
  for (uint64_t tag; (tag = cursor_uint(&entries, file->word_bytes)) != DT_NULL;) {
    uint64_t value = cursor_uint(&entries, file->word_bytes);
    for (size_t i = 0; i < count; i++)
      values[i] = tags[i] == tag ? value : values[i];
  }
  return result;
}
