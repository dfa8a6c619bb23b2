#include "jit/object_file.h"

static struct cursor range_of(const struct buffer *file, uint64_t offset, uint64_t size) {
  struct cursor rest = cursor_make(file->data, file->size);
  cursor_take(&rest, offset);
  return cursor_slice(&rest, size);
}

void object_read(const struct buffer *file, uint64_t offset, void *out, size_t size) {
  struct cursor range = range_of(file, offset, size);
  memset(out, 0, size);
  memcpy(out, range.at, cursor_left(&range));
}

void object_write(struct buffer *file, uint64_t offset, const void *data, size_t size) {
  if (!range_of(file, offset, size).failed)
    memcpy(file->data + offset, data, size);
}

Elf64_Ehdr object_header(const struct buffer *file) {
  Elf64_Ehdr header;
  object_read(file, 0, &header, sizeof header);
  return header;
}

static uint64_t section_offset(const struct buffer *file, uint32_t index) {
  Elf64_Ehdr header = object_header(file);
  return index < header.e_shnum ? header.e_shoff + index * sizeof(Elf64_Shdr) : UINT64_MAX;
}

Elf64_Shdr object_section(const struct buffer *file, uint32_t index) {
  Elf64_Shdr section;
  object_read(file, section_offset(file, index), &section, sizeof section);
  return section;
}

void object_set_section(struct buffer *file, uint32_t index, const Elf64_Shdr *section) {
  object_write(file, section_offset(file, index), section, sizeof *section);
}

struct cursor object_contents(const struct buffer *file, const Elf64_Shdr *section) {
  return range_of(file, section->sh_offset, section->sh_size);
}

const char *object_string(const struct buffer *file, uint32_t index, uint32_t offset) {
  Elf64_Shdr section = object_section(file, index);
  struct cursor strings = object_contents(file, &section);
  cursor_take(&strings, offset);
  return cursor_string(&strings);
}

uint32_t object_symbol_table(const struct buffer *file) {
  Elf64_Ehdr header = object_header(file);
  if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64)
    return 0;
  for (uint32_t i = 1; i < header.e_shnum; i++) {
    Elf64_Shdr table = object_section(file, i);
    if (table.sh_type == SHT_SYMTAB)
      return object_section(file, table.sh_link).sh_type == SHT_STRTAB ? i : 0;
  }
  return 0;
}

// Copies a range of the file to its end, followed by `more`. Returns where the copy starts.
static uint64_t range_extend(struct buffer *file, uint64_t offset, uint64_t size, const void *more,
                             size_t more_size) {
  if (range_of(file, offset, size).failed)
    size = 0;
  buffer_append(file, (uint8_t[8]){0}, -file->size % 8);
  uint64_t start = file->size;
  uint8_t *room = size ? buffer_reserve(file, size) : NULL;
  if (room) {
    memcpy(room, file->data + offset, size);
    file->size += size;
  }
  buffer_append(file, more, more_size);
  return start;
}

void object_extend_section(struct buffer *file, uint32_t index, const void *more, size_t size) {
  Elf64_Shdr section = object_section(file, index);
  section.sh_offset = range_extend(file, section.sh_offset, section.sh_size, more, size);
  section.sh_size = file->size - section.sh_offset;
  object_set_section(file, index, &section);
}

uint32_t object_add_section(struct buffer *file, const char *name, Elf64_Shdr section) {
  Elf64_Ehdr header = object_header(file);
  if (header.e_shnum >= SHN_LORESERVE - 1)
    return 0;
  section.sh_name = (uint32_t)object_section(file, header.e_shstrndx).sh_size;
  object_extend_section(file, header.e_shstrndx, name, strlen(name) + 1);
  uint32_t index = header.e_shnum++;
  header.e_shoff =
      range_extend(file, header.e_shoff, index * sizeof section, &section, sizeof section);
  object_write(file, 0, &header, sizeof header);
  return index;
}
