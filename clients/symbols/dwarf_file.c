#include "symbols/dwarf_file.h"
#include "base/array.h"
#include "symbols/demangle.h"
#include "symbols/lazy_section.h"
#include <dwarf.h>
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>

// Limit: a split unit's addresses or ranges, where their size is not stated. Past it: later inlined
// calls are left out.
#define LIMIT_SPLIT_TABLE_BYTES (1 * MIB)

enum section_id {
  SECTION_INFO,
  SECTION_LINE,
  SECTION_STR,
  SECTION_FIRST_WHOLE, // libdw reads these anywhere, at any time; they are the small ones
  SECTION_ABBREV = SECTION_FIRST_WHOLE,
  SECTION_LINE_STR,
  SECTION_STR_OFFSETS,
  SECTION_ADDR,
  SECTION_RANGES,
  SECTION_RNGLISTS,
  SECTION_COUNT,
};

static const char *const section_names[SECTION_COUNT] = {
    "info", "line", "str", "abbrev", "line_str", "str_offsets", "addr", "ranges", "rnglists"};

enum {
  UNIT_HEAD_BYTES = 4 * KIB, // holds a unit's header and root entry
  ALIGNMENT_BYTES = 2 * MIB, // of large sections, for huge pages
};

// The start of the image that libelf is given.
struct image_headers {
  Elf64_Ehdr file;
  Elf64_Shdr sections[2 + SECTION_COUNT]; // the null section, the names, then ours
  char names[32 * (SECTION_COUNT + 1)];
};

struct dwarf_file {
  struct elf_image *image;
  struct lazy_section sections[SECTION_COUNT];
  uint8_t *memory;
  size_t memory_bytes;
  Elf *elf;
  Dwarf *dwarf;
  struct dwarf_file *shared;
  uint64_t *unit_ends; // of the units whose heads have been read
  size_t unit_count, unit_capacity;
};

static size_t alignment_of(const struct lazy_section *section) {
  return section->stored.size >= ALIGNMENT_BYTES / 2 ? ALIGNMENT_BYTES : (size_t)getpagesize();
}

static int find_sections(struct dwarf_file *file, const char *suffix) {
  int result = 0;
  for (size_t i = 0; i < SECTION_COUNT && result == 0; i++) {
    char name[32];
    snprintf(name, sizeof name, "%s%s", section_names[i], suffix);
    file->sections[i].image = file->image;
    result = debug_section_find(file->image, name, &file->sections[i].stored);
  }
  return result;
}

static int place_sections(struct dwarf_file *file) {
  uint64_t total = sizeof(struct image_headers);
  for (size_t i = 0; i < SECTION_COUNT; i++) {
    struct lazy_section *section = &file->sections[i];
    total += section->stored.size + 2 * alignment_of(section);
  }
  if (total != (size_t)total)
    return -EFBIG;
  void *memory = mmap(NULL, (size_t)total, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED)
    return -ENOMEM;
  file->memory = memory;
  file->memory_bytes = (size_t)total;
  uint8_t *next = file->memory + sizeof(struct image_headers);
  for (size_t i = 0; i < SECTION_COUNT; i++) {
    struct lazy_section *section = &file->sections[i];
    section->data = next + -(uintptr_t)next % alignment_of(section);
    // The zeros after each section end any string or number.
    next = section->data + section->stored.size + alignment_of(section) / 2;
  }
  return 0;
}

static void write_headers(struct dwarf_file *file) {
  struct image_headers *headers = (void *)file->memory;
  headers->sections[1] = (Elf64_Shdr){.sh_type = SHT_STRTAB,
                                      .sh_offset = offsetof(struct image_headers, names),
                                      .sh_size = sizeof headers->names};
  uint16_t count = 2;
  for (size_t i = 0; i < SECTION_COUNT; i++) {
    const struct lazy_section *section = &file->sections[i];
    if (!section->stored.size)
      continue;
    uint32_t name = 32 * ((uint32_t)i + 1);
    snprintf(headers->names + name, 32, ".debug_%s", section_names[i]);
    headers->sections[count++] = (Elf64_Shdr){.sh_name = name,
                                              .sh_type = SHT_PROGBITS,
                                              .sh_offset = (size_t)(section->data - file->memory),
                                              .sh_size = section->stored.size,
                                              .sh_addralign = 1};
  }
  headers->file = (Elf64_Ehdr){
      .e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
      .e_type = ET_DYN,
      .e_machine = file->image->elf->header.e_machine,
      .e_version = EV_CURRENT,
      .e_shoff = offsetof(struct image_headers, sections),
      .e_ehsize = sizeof(Elf64_Ehdr),
      .e_shentsize = sizeof(Elf64_Shdr),
      .e_shnum = count,
      .e_shstrndx = 1};
}

static int start_libdw(struct dwarf_file *file) {
  write_headers(file);
  for (size_t i = SECTION_FIRST_WHOLE; i < SECTION_COUNT; i++)
    if (!lazy_section_need(&file->sections[i], 0, UINT64_MAX))
      return -EBADMSG;
  elf_version(EV_CURRENT);
  file->elf = elf_memory((char *)file->memory, file->memory_bytes);
  file->dwarf = file->elf ? dwarf_begin_elf(file->elf, DWARF_C_READ, NULL) : NULL;
  if (!file->dwarf)
    return -EBADMSG;
  if (file->shared)
    dwarf_setalt(file->dwarf, file->shared->dwarf);
  return 0;
}

struct dwarf_file *dwarf_file_open(struct elf_image *image, struct dwarf_file *shared) {
  struct dwarf_file *file = image ? calloc(1, sizeof *file) : NULL;
  if (!file) {
    dwarf_file_free(shared);
    return NULL;
  }
  file->image = image;
  file->shared = shared;
  if (elf_image_note(image, find_sections(file, "") ?: place_sections(file) ?: start_libdw(file)) == 0)
    return file;
  dwarf_file_free(file);
  return NULL;
}

static int cut_to_slices(struct dwarf_file *file, const struct dwarf_slice *slices) {
  // Before DWARF 5 the last number meant another section, but a package then has no range lists.
  static const uint8_t numbers[SECTION_COUNT] = {[SECTION_INFO] = DW_SECT_INFO,
                                                 [SECTION_ABBREV] = DW_SECT_ABBREV,
                                                 [SECTION_LINE] = DW_SECT_LINE,
                                                 [SECTION_STR_OFFSETS] = DW_SECT_STR_OFFSETS,
                                                 [SECTION_RNGLISTS] = DW_SECT_RNGLISTS};
  for (size_t i = 0; slices && i < SECTION_COUNT; i++) {
    struct debug_section *section = &file->sections[i].stored;
    struct dwarf_slice slice = slices[numbers[i]];
    if (!numbers[i] || !section->size)
      continue;
    if (section->compression != SECTION_PLAIN || slice.offset + slice.size > section->size)
      return -EBADMSG;
    section->stored.offset += slice.offset;
    section->size = section->stored.size = slice.size;
  }
  return 0;
}

// What the skeleton's attribute points to in one of its file's tables.
static struct cursor skeleton_table(struct dwarf_file *parent, enum section_id id,
                                    Dwarf_Die *skeleton, unsigned name) {
  struct cursor table = cursor_make(parent->sections[id].data,
                                    (size_t)parent->sections[id].stored.size),
                header = table;
  Dwarf_Attribute attribute;
  Dwarf_Word base = 0;
  dwarf_formudata(dwarf_attr(skeleton, name, &attribute), &base);
  cursor_take(&table, base);
  // In DWARF 5, the length and four more bytes come just before.
  cursor_take(&header, base - 8);
  uint64_t size = name == DW_AT_addr_base ? cursor_u32(&header) - UINT64_C(4) : UINT64_MAX;
  return cursor_make(table.at,
                     MIN(cursor_left(&table), size < UINT32_MAX ? size : LIMIT_SPLIT_TABLE_BYTES));
}

struct dwarf_file *dwarf_file_open_split(struct elf_image *image, const struct dwarf_slice *slices,
                                         struct dwarf_file *parent, Dwarf_Die *skeleton) {
  struct dwarf_file *file = calloc(1, sizeof *file);
  if (!file)
    return NULL;
  file->image = image;
  bool is_gnu = !dwarf_hasattr(skeleton, DW_AT_addr_base);
  struct cursor tables[SECTION_COUNT] = {
      [SECTION_ADDR] = skeleton_table(parent, SECTION_ADDR, skeleton,
                                      is_gnu ? DW_AT_GNU_addr_base : DW_AT_addr_base)};
  if (is_gnu)
    tables[SECTION_RANGES] =
        skeleton_table(parent, SECTION_RANGES, skeleton, DW_AT_GNU_ranges_base);
  int result = find_sections(file, ".dwo") ?: cut_to_slices(file, slices);
  for (size_t i = 0; i < SECTION_COUNT; i++)
    if (tables[i].at)
      file->sections[i].stored.size = file->sections[i].ready_bytes = cursor_left(&tables[i]);
  result = result ?: place_sections(file);
  for (size_t i = 0; i < SECTION_COUNT && result == 0; i++)
    if (tables[i].at)
      memcpy(file->sections[i].data, tables[i].at, cursor_left(&tables[i]));
  if (result == 0 && start_libdw(file) == 0)
    return file;
  dwarf_file_free(file);
  return NULL;
}

void dwarf_file_free(struct dwarf_file *file) {
  if (!file)
    return;
  dwarf_end(file->dwarf);
  elf_end(file->elf);
  dwarf_file_free(file->shared);
  for (size_t i = 0; i < SECTION_COUNT; i++)
    lazy_section_free(&file->sections[i]);
  if (file->memory)
    munmap(file->memory, file->memory_bytes);
  free(file->unit_ends);
  free(file);
}

// Where the unit or line table at `offset` ends; 0 if that is not inside the section.
static uint64_t read_end(struct lazy_section *section, uint64_t offset) {
  if (offset >= section->stored.size || !lazy_section_need(section, offset, UNIT_HEAD_BYTES))
    return 0;
  struct cursor cursor =
      cursor_make(section->data + offset, (size_t)(section->stored.size - offset));
  uint64_t length = cursor_u32(&cursor);
  cursor_take(&cursor, length == UINT32_MAX ? cursor_u64(&cursor) : length);
  if (!cursor.failed && length)
    return (uint64_t)(cursor.at - section->data);
  elf_image_note(section->image, -EBADMSG);
  return 0;
}

static uint64_t unit_start(const struct dwarf_file *file, size_t number) {
  return number ? file->unit_ends[number - 1] : 0;
}

// libdw finds a unit by walking the heads of all before it, so they are read in order.
static bool read_next_head(struct dwarf_file *file) {
  uint64_t end = read_end(&file->sections[SECTION_INFO], unit_start(file, file->unit_count));
  if (!end || ARRAY_RESERVE(file->unit_ends, file->unit_capacity, file->unit_count + 1) < 0)
    return false;
  file->unit_ends[file->unit_count++] = end;
  return true;
}

static bool need_unit_around(struct dwarf_file *file, uint64_t offset) {
  // Asking for the far end first lets a compressed section choose the quickest way there.
  if (!lazy_section_need(&file->sections[SECTION_INFO], offset, 1))
    return false;
  while (unit_start(file, file->unit_count) <= offset)
    if (!read_next_head(file))
      return false;
  size_t number = 0;
  for (size_t end = file->unit_count; number < end;) {
    size_t middle = number + (end - number) / 2;
    if (file->unit_ends[middle] <= offset)
      number = middle + 1;
    else
      end = middle;
  }
  uint64_t start = unit_start(file, number);
  return lazy_section_need(&file->sections[SECTION_INFO], start, file->unit_ends[number] - start);
}

static bool get_root(struct dwarf_file *file, uint64_t offset, Dwarf_Die *root) {
  Dwarf_Off next;
  size_t header_bytes;
  if (dwarf_nextcu(file->dwarf, offset, &next, &header_bytes, NULL, NULL, NULL) == 0 &&
      dwarf_offdie(file->dwarf, offset + header_bytes, root) && dwarf_tag(root) != DW_TAG_invalid)
    return true;
  elf_image_note(file->image, -EBADMSG);
  return false;
}

bool dwarf_file_peek_unit(struct dwarf_file *file, size_t number, uint64_t *offset,
                          Dwarf_Die *root) {
  while (file->unit_count <= number)
    if (!read_next_head(file))
      return false;
  *offset = unit_start(file, number);
  return get_root(file, *offset, root);
}

bool dwarf_file_load_unit(struct dwarf_file *file, uint64_t offset, Dwarf_Die *root) {
  return need_unit_around(file, offset) && get_root(file, offset, root);
}

bool dwarf_file_load_lines(struct dwarf_file *file, Dwarf_Die *root) {
  dwarf_file_string(file, root, DW_AT_comp_dir); // libdw reads it with the line table
  Dwarf_Attribute attribute;
  Dwarf_Word lines;
  if (dwarf_formudata(dwarf_attr(root, DW_AT_stmt_list, &attribute), &lines) != 0)
    return false;
  uint64_t end = read_end(&file->sections[SECTION_LINE], lines);
  return end && lazy_section_need(&file->sections[SECTION_LINE], lines, end - lines);
}

// The file that an attribute's value points into; NULL if that is a shared file we do not have.
static struct dwarf_file *target_file(struct dwarf_file *file, Dwarf_Attribute *attribute) {
  if (dwarf_cu_getdwarf(attribute->cu) != file->dwarf)
    file = file->shared;
  switch (attribute->form) {
  case DW_FORM_GNU_ref_alt:
  case DW_FORM_GNU_strp_alt:
  case DW_FORM_ref_sup4:
  case DW_FORM_ref_sup8:
  case DW_FORM_strp_sup:
    return file->shared;
  default:
    return file;
  }
}

static uint64_t read_reference(Dwarf_Attribute *attribute) {
  Dwarf_Die root;
  Dwarf_Half version = 0;
  uint8_t address_bytes = 0, offset_bytes = 0;
  dwarf_cu_die(attribute->cu, &root, &version, NULL, &address_bytes, &offset_bytes, NULL, NULL);
  size_t size = version == 2 && attribute->form == DW_FORM_ref_addr ? address_bytes : offset_bytes;
  struct cursor cursor = cursor_make(attribute->valp, size); // at worst, into the zeros after it
  return cursor_uint(&cursor, size);
}

bool dwarf_file_follow(struct dwarf_file *file, Dwarf_Die *die, unsigned name, Dwarf_Die *target) {
  Dwarf_Attribute attribute;
  // A signature would make libdw search every unit, and leads only to a type.
  if (!dwarf_attr(die, name, &attribute) || attribute.form == DW_FORM_ref_sig8 ||
      !(file = target_file(file, &attribute)))
    return false;
  if ((attribute.form == DW_FORM_ref_addr || attribute.form == DW_FORM_GNU_ref_alt) &&
      !need_unit_around(file, read_reference(&attribute)))
    return false;
  return dwarf_formref_die(&attribute, target) != NULL;
}

const char *dwarf_file_string(struct dwarf_file *file, Dwarf_Die *die, unsigned name) {
  Dwarf_Attribute attribute;
  if (!dwarf_attr(die, name, &attribute) || !(file = target_file(file, &attribute)))
    return NULL;
  const char *text = dwarf_formstring(&attribute);
  struct lazy_section *strings = &file->sections[SECTION_STR];
  uint64_t offset = (uintptr_t)text - (uintptr_t)strings->data;
  if (!text || !lazy_section_need(strings, offset, LIMIT_MANGLED_NAME_BYTES + 1))
    return NULL;
  return text[0] ? text : NULL;
}
