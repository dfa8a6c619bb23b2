#include "symbols/elf_image.h"
#include "base/text.h"
#include <errno.h>

// Limit: section or program headers. Past it: the table is not used.
#define LIMIT_MODULE_HEADERS 65535U
// Limit: the part of a note that is searched. Past it: the file has no build id.
#define LIMIT_MODULE_NOTE_BYTES (16 * KIB)

struct header_table {
  uint64_t offset, entry_bytes, count;
};

int elf_image_note(struct elf_image *image, int result) {
  if (result < 0 && !image->damage)
    image->damage = result;
  return result;
}

int elf_image_load(struct elf_image *image, uint64_t offset, uint64_t size, struct blob *out) {
  *out = (struct blob){0};
  int result = size > file_bytes_size(image->file) ? -EBADMSG : blob_allocate(out, size);
  if (result == 0)
    result = file_bytes_read(image->file, offset, out->data, out->size);
  if (result < 0)
    blob_free(out);
  return elf_image_note(image, result);
}

int elf_image_load_section(struct elf_image *image, const Elf64_Shdr *section, struct blob *out) {
  *out = (struct blob){0};
  if (!section || section->sh_type == SHT_NOBITS)
    return 0;
  return elf_image_load(image, section->sh_offset, section->sh_size, out);
}

int elf_image_load_address(struct elf_image *image, uint64_t address, uint64_t size,
                           struct blob *out) {
  for (size_t i = 0; i < image->segment_count; i++) {
    const Elf64_Phdr *segment = &image->segments[i];
    uint64_t into = address - segment->p_vaddr;
    if (segment->p_type == PT_LOAD && into < segment->p_filesz)
      return elf_image_load(image, segment->p_offset + into, MIN(size, segment->p_filesz - into),
                            out);
  }
  *out = (struct blob){0};
  return elf_image_note(image, -EBADMSG);
}

static int load_table(struct elf_image *image, struct header_table table, struct blob *out) {
  if (table.count > LIMIT_MODULE_HEADERS)
    return -EFBIG;
  return elf_image_load(image, table.offset, table.count * table.entry_bytes, out);
}

static int read_segments(struct elf_image *image, struct header_table table) {
  size_t word = image->word_bytes;
  if (!table.count)
    return 0;
  if (table.entry_bytes != (word == 8 ? sizeof(Elf64_Phdr) : sizeof(Elf32_Phdr)))
    return -EBADMSG;
  AUTO_BLOB struct blob bytes = {0};
  int result = load_table(image, table, &bytes);
  if (result < 0)
    return result;
  image->segments = calloc((size_t)table.count, sizeof *image->segments);
  if (!image->segments)
    return -ENOMEM;
  struct cursor cursor = blob_cursor(&bytes, 0);
  while (image->segment_count < table.count) {
    Elf64_Phdr *segment = &image->segments[image->segment_count++];
    segment->p_type = cursor_u32(&cursor);
    if (word == 8)
      segment->p_flags = cursor_u32(&cursor);
    segment->p_offset = cursor_uint(&cursor, word);
    segment->p_vaddr = cursor_uint(&cursor, word);
    segment->p_paddr = cursor_uint(&cursor, word);
    segment->p_filesz = cursor_uint(&cursor, word);
    segment->p_memsz = cursor_uint(&cursor, word);
    if (word == 4)
      segment->p_flags = cursor_u32(&cursor);
    segment->p_align = cursor_uint(&cursor, word);
  }
  return 0;
}

static int read_sections(struct elf_image *image, struct header_table table, size_t names_index) {
  size_t word = image->word_bytes;
  if (!table.count || !table.offset)
    return 0;
  if (table.entry_bytes != (word == 8 ? sizeof(Elf64_Shdr) : sizeof(Elf32_Shdr)))
    return -EBADMSG;
  AUTO_BLOB struct blob bytes = {0};
  int result = load_table(image, table, &bytes);
  if (result < 0)
    return result;
  image->sections = calloc((size_t)table.count, sizeof *image->sections);
  if (!image->sections)
    return -ENOMEM;
  struct cursor cursor = blob_cursor(&bytes, 0);
  while (image->section_count < table.count) {
    Elf64_Shdr *section = &image->sections[image->section_count++];
    section->sh_name = cursor_u32(&cursor);
    section->sh_type = cursor_u32(&cursor);
    section->sh_flags = cursor_uint(&cursor, word);
    section->sh_addr = cursor_uint(&cursor, word);
    section->sh_offset = cursor_uint(&cursor, word);
    section->sh_size = cursor_uint(&cursor, word);
    section->sh_link = cursor_u32(&cursor);
    section->sh_info = cursor_u32(&cursor);
    section->sh_addralign = cursor_uint(&cursor, word);
    section->sh_entsize = cursor_uint(&cursor, word);
  }
  if (names_index >= image->section_count)
    return -EBADMSG;
  return elf_image_load_section(image, &image->sections[names_index], &image->section_names);
}

static void skip_padding(struct cursor *cursor, const struct blob *notes, size_t alignment) {
  cursor_take(cursor, -(size_t)(cursor->at - notes->data) & (alignment - 1));
}

static void read_notes(struct elf_image *image, uint64_t offset, uint64_t size, uint64_t align) {
  AUTO_BLOB struct blob notes = {0};
  if (image->build_id[0] ||
      elf_image_load(image, offset, MIN(size, LIMIT_MODULE_NOTE_BYTES), &notes) < 0)
    return;
  for (struct cursor cursor = blob_cursor(&notes, 0); cursor_left(&cursor);) {
    uint32_t name_size = cursor_u32(&cursor);
    uint32_t id_size = cursor_u32(&cursor);
    uint32_t type = cursor_u32(&cursor);
    const uint8_t *name = cursor_take(&cursor, name_size);
    skip_padding(&cursor, &notes, align == 8 ? 8 : 4);
    const uint8_t *id = cursor_take(&cursor, id_size);
    if (name && id && type == NT_GNU_BUILD_ID && name_size == 4 && memcmp(name, "GNU", 4) == 0 &&
        id_size <= ELF_BUILD_ID_MAX_BYTES) {
      text_from_bytes_hex(image->build_id, id, id_size);
      return;
    }
    skip_padding(&cursor, &notes, align == 8 ? 8 : 4);
  }
}

// Sections come first: the segments of a separate debug file can describe the original's layout.
static void read_build_id(struct elf_image *image) {
  for (size_t i = 0; i < image->section_count; i++) {
    const Elf64_Shdr *section = &image->sections[i];
    if (section->sh_type == SHT_NOTE)
      read_notes(image, section->sh_offset, section->sh_size, section->sh_addralign);
  }
  for (size_t i = 0; i < image->segment_count; i++) {
    const Elf64_Phdr *segment = &image->segments[i];
    if (segment->p_type == PT_NOTE)
      read_notes(image, segment->p_offset, segment->p_filesz, segment->p_align);
  }
}

static int read_headers(struct elf_image *image) {
  uint8_t header[sizeof(Elf64_Ehdr)];
  int result = file_bytes_read(image->file, 0, header, sizeof header);
  if (result < 0)
    return result == -EBADMSG ? -ENOEXEC : result;
  if (memcmp(header, ELFMAG, SELFMAG) != 0 || header[EI_DATA] != ELFDATA2LSB ||
      (header[EI_CLASS] != ELFCLASS32 && header[EI_CLASS] != ELFCLASS64))
    return -ENOEXEC;
  size_t word = image->word_bytes = header[EI_CLASS] == ELFCLASS64 ? 8 : 4;

  struct header_table segments, sections;
  struct cursor cursor = cursor_make(header, sizeof header);
  cursor_take(&cursor, offsetof(Elf64_Ehdr, e_machine));
  image->machine = cursor_u16(&cursor);
  cursor_take(&cursor, 4 + word); // version, entry point
  segments.offset = cursor_uint(&cursor, word);
  sections.offset = cursor_uint(&cursor, word);
  cursor_take(&cursor, 4 + 2); // flags, header size
  segments.entry_bytes = cursor_u16(&cursor);
  segments.count = cursor_u16(&cursor);
  sections.entry_bytes = cursor_u16(&cursor);
  sections.count = cursor_u16(&cursor);

  result = read_segments(image, segments);
  if (result < 0)
    return result;
  // The loader ignores section headers, so a program can run with bad ones.
  if (elf_image_note(image, read_sections(image, sections, cursor_u16(&cursor))) < 0)
    image->section_count = 0;
  read_build_id(image);
  return 0;
}

int elf_image_open(struct file_bytes *file, struct elf_image **image) {
  *image = NULL;
  if (!file)
    return -ENOENT;
  struct elf_image *opened = calloc(1, sizeof *opened);
  if (!opened) {
    file_bytes_free(file);
    return -ENOMEM;
  }
  opened->file = file;
  int result = read_headers(opened);
  if (result < 0)
    elf_image_free(opened);
  else
    *image = opened;
  return result;
}

void elf_image_free(struct elf_image *image) {
  if (!image)
    return;
  file_bytes_free(image->file);
  free(image->segments);
  free(image->sections);
  blob_free(&image->section_names);
  free(image);
}

const Elf64_Shdr *elf_image_section(const struct elf_image *image, const char *name) {
  for (size_t i = 0; image && i < image->section_count; i++) {
    const Elf64_Shdr *section = &image->sections[i];
    if (section->sh_type != SHT_NOBITS && section->sh_size &&
        strcmp(blob_string(&image->section_names, section->sh_name), name) == 0)
      return section;
  }
  return NULL;
}

const Elf64_Shdr *elf_image_section_of_type(const struct elf_image *image, uint32_t type) {
  for (size_t i = 0; image && i < image->section_count; i++)
    if (image->sections[i].sh_type == type && image->sections[i].sh_size)
      return &image->sections[i];
  return NULL;
}

const Elf64_Phdr *elf_image_segment(const struct elf_image *image, uint32_t type) {
  for (size_t i = 0; image && i < image->segment_count; i++)
    if (image->segments[i].p_type == type && image->segments[i].p_filesz)
      return &image->segments[i];
  return NULL;
}

uint64_t elf_image_dynamic_value(const struct elf_image *image, const struct blob *dynamic,
                                 uint64_t tag) {
  struct cursor cursor = blob_cursor(dynamic, 0);
  for (uint64_t found; (found = cursor_uint(&cursor, image->word_bytes)) != DT_NULL;) {
    uint64_t value = cursor_uint(&cursor, image->word_bytes);
    if (found == tag)
      return value;
  }
  return 0;
}
