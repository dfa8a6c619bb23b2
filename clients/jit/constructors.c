#include "jit/constructors.h"

#include "base/cursor.h"
#include "base/text.h"
#include <elf.h>
#include <errno.h>
#include <sys/random.h>

struct trailer {
  uint64_t marker[2];
  uint64_t first_rank, count;
};

// Out of range, these give zeros and no bytes.
static void read_at(struct cursor bytes, uint64_t offset, void *out, size_t size) {
  cursor_take(&bytes, offset);
  const uint8_t *found = cursor_take(&bytes, size);
  memset(out, 0, size);
  if (found)
    memcpy(out, found, size);
}

static struct cursor contents(struct cursor file, const Elf64_Shdr *section) {
  cursor_take(&file, section->sh_offset);
  return cursor_slice(&file, section->sh_size);
}

static Elf64_Shdr section_at(struct cursor file, const Elf64_Ehdr *header, uint32_t index) {
  Elf64_Shdr section;
  read_at(file, index < header->e_shnum ? header->e_shoff + index * sizeof section : UINT64_MAX,
          &section, sizeof section);
  return section;
}

// A changed copy of an object. A section that grows moves to the end.
struct editor {
  struct cursor file;
  Elf64_Ehdr header;
  struct buffer copy, symbols, strings;
};

static void editor_free(struct editor *editor) {
  buffer_free(&editor->copy);
  buffer_free(&editor->symbols);
  buffer_free(&editor->strings);
}

static void section_extend(struct editor *editor, uint32_t index, const void *more, size_t size) {
  Elf64_Shdr section = section_at(editor->file, &editor->header, index);
  struct cursor old = contents(editor->file, &section);
  struct buffer *copy = &editor->copy;
  if (!copy->size)
    buffer_append(copy, editor->file.at, cursor_left(&editor->file));
  buffer_append(copy, (uint8_t[8]){0}, -copy->size % 8);
  section.sh_offset = copy->size;
  section.sh_size = cursor_left(&old) + size;
  buffer_append(copy, old.at, cursor_left(&old));
  buffer_append(copy, more, size);
  if (!copy->failed)
    memcpy(copy->data + editor->header.e_shoff + index * sizeof section, &section, sizeof section);
}

// A section's name ends with its priority, if it has one.
static uint64_t priority_of(const struct editor *editor, const Elf64_Shdr *array) {
  Elf64_Shdr table = section_at(editor->file, &editor->header, editor->header.e_shstrndx);
  struct cursor names = contents(editor->file, &table);
  cursor_take(&names, array->sh_name);
  const char *dot = strrchr(cursor_string(&names), '.');
  uint64_t priority;
  return dot && text_to_u64(dot + 1, UINT16_MAX, &priority) == 0 ? priority : UINT16_MAX + 1;
}

int constructors_mark(struct constructors *constructors, struct buffer *file) {
  CLEANUP(editor_free) struct editor editor = {cursor_make(file->data, file->size)};
  const Elf64_Ehdr *header = &editor.header;
  read_at(editor.file, 0, &editor.header, sizeof editor.header);
  uint32_t table_index = 0;
  while (table_index < header->e_shnum &&
         section_at(editor.file, header, table_index).sh_type != SHT_SYMTAB)
    table_index++;
  Elf64_Shdr table = section_at(editor.file, header, table_index);
  Elf64_Shdr names = section_at(editor.file, header, table.sh_link);
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 || header->e_ident[EI_CLASS] != ELFCLASS64 ||
      table.sh_type != SHT_SYMTAB || names.sh_type != SHT_STRTAB)
    return 0;
  if (!constructors->count && getrandom(constructors->marker, sizeof constructors->marker, 0) < 0)
    return -errno;

  for (uint16_t i = 0; i < header->e_shnum; i++) {
    Elf64_Shdr array = section_at(editor.file, header, i);
    if (array.sh_type != SHT_INIT_ARRAY || array.sh_size < sizeof(uint64_t) ||
        contents(editor.file, &array).failed)
      continue;
    struct trailer trailer = {{constructors->marker[0], constructors->marker[1]},
                              priority_of(&editor, &array) << 32 | constructors->count,
                              array.sh_size / sizeof(uint64_t)};
    section_extend(&editor, i, &trailer, sizeof trailer);
    Elf64_Sym symbol = {(uint32_t)(names.sh_size + editor.strings.size),
                        ELF64_ST_INFO(STB_GLOBAL, STT_OBJECT), .st_shndx = i};
    buffer_append(&editor.symbols, &symbol, sizeof symbol);
    buffer_printf(&editor.strings, "sonde.constructors.%u", constructors->count);
    buffer_append_byte(&editor.strings, 0);
    constructors->count += (uint32_t)trailer.count;
  }
  if (editor.symbols.size) {
    section_extend(&editor, table_index, editor.symbols.data, editor.symbols.size);
    section_extend(&editor, table.sh_link, editor.strings.data, editor.strings.size);
    buffer_clear(file);
    buffer_append(file, editor.copy.data, editor.copy.size);
  }
  if (file->failed || editor.copy.failed || editor.symbols.failed || editor.strings.failed)
    return -ENOMEM;
  return editor.symbols.size != 0;
}

void constructors_find(struct constructors *constructors, const uint8_t *bytes, size_t size) {
  struct cursor all = cursor_make(bytes, size);
  for (const uint8_t *at = all.at;
       constructors->count &&
       (at = memmem(at, (size_t)(all.end - at), constructors->marker, sizeof constructors->marker));
       at++) {
    struct trailer trailer;
    size_t offset = (size_t)(at - all.at);
    read_at(all, offset, &trailer, sizeof trailer);
    for (uint64_t i = 0; trailer.count <= offset / sizeof(uint64_t) && i < trailer.count; i++) {
      struct constructor found = {trailer.first_rank + i};
      read_at(all, offset - (trailer.count - i) * sizeof(uint64_t), &found.address,
              sizeof found.address);
      buffer_append(&constructors->found, &found, sizeof found);
    }
  }
}

static int compare_ranks(const void *left, const void *right) {
  const struct constructor *a = left, *b = right;
  return (a->rank > b->rank) - (a->rank < b->rank);
}

const struct constructor *constructors_sorted(struct constructors *constructors, size_t *count) {
  *count = constructors->found.size / sizeof(struct constructor);
  if (*count)
    qsort(constructors->found.data, *count, sizeof(struct constructor), compare_ranks);
  return (const void *)constructors->found.data;
}
