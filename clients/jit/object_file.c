#include "jit/object_file.h"

#include <gelf.h>

struct object object_open(struct buffer *file) {
  struct object object = {file};
  elf_version(EV_CURRENT);
  Elf *elf = elf_memory((char *)file->data, file->size);
  Elf64_Shdr section;
  uint32_t symbols = 0, count = 0;
  if (gelf_getclass(elf) == ELFCLASS64 && gelf_getehdr(elf, &object.header))
    for (; count < object.header.e_shnum && gelf_getshdr(elf_getscn(elf, count), &section);
         count++) {
      buffer_append(&object.sections, &section, sizeof section);
      symbols = symbols ?: section.sh_type == SHT_SYMTAB ? count : 0;
    }
  elf_end(elf);
  file->failed |= object.sections.failed;
  if (symbols && count == object.header.e_shnum && !file->failed &&
      object_section(&object, object_section(&object, symbols)->sh_link)->sh_type == SHT_STRTAB)
    object.symbols = symbols;
  return object;
}

static uint64_t end_aligned(struct buffer *file) {
  buffer_append(file, (uint8_t[8]){0}, -file->size % 8);
  return file->size;
}

void object_store_headers(struct object *object) {
  object->header.e_shoff = end_aligned(object->file);
  buffer_append(object->file, object->sections.data, object->sections.size);
  object_write(object, 0, &object->header, sizeof object->header);
}

void object_close(struct object *object) {
  buffer_free(&object->sections);
}

static struct cursor range_of(const struct object *object, uint64_t offset, uint64_t size) {
  struct cursor rest = cursor_make(object->file->data, object->file->size);
  cursor_take(&rest, offset);
  return cursor_slice(&rest, size);
}

void object_read(const struct object *object, uint64_t offset, void *out, size_t size) {
  struct cursor range = range_of(object, offset, size);
  memset(out, 0, size);
  memcpy(out, range.at, cursor_left(&range));
}

void object_write(struct object *object, uint64_t offset, const void *data, size_t size) {
  if (!range_of(object, offset, size).failed)
    memcpy(object->file->data + offset, data, size);
}

Elf64_Shdr *object_section(const struct object *object, uint32_t index) {
  return (Elf64_Shdr *)(void *)object->sections.data + (index < object->header.e_shnum ? index : 0);
}

struct cursor object_contents(const struct object *object, const Elf64_Shdr *section) {
  return range_of(object, section->sh_offset, section->sh_size);
}

const char *object_string(const struct object *object, uint32_t index, uint32_t offset) {
  struct cursor strings = object_contents(object, object_section(object, index));
  cursor_take(&strings, offset);
  return cursor_string(&strings);
}

void object_extend_section(struct object *object, uint32_t index, const void *more, size_t size) {
  struct buffer *file = object->file;
  Elf64_Shdr *section = object_section(object, index);
  uint64_t kept = object_contents(object, section).failed ? 0 : section->sh_size;
  uint64_t start = end_aligned(file);
  if (kept && buffer_reserve(file, kept)) // so that appending does not move the original
    buffer_append(file, file->data + section->sh_offset, kept);
  buffer_append(file, more, size);
  section->sh_offset = start;
  section->sh_size = file->size - start;
}

uint32_t object_add_section(struct object *object, const char *name, Elf64_Shdr section) {
  if (object->header.e_shnum >= SHN_LORESERVE - 1)
    return 0;
  section.sh_name = (uint32_t)object_section(object, object->header.e_shstrndx)->sh_size;
  object_extend_section(object, object->header.e_shstrndx, name, strlen(name) + 1);
  buffer_append(&object->sections, &section, sizeof section);
  object->file->failed |= object->sections.failed;
  return object->sections.failed ? 0 : object->header.e_shnum++;
}
