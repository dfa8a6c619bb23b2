#include "symbols/go_table.h"
#include <errno.h>

#define MAGIC_GO_1_18 0xfffffff0U
#define MAGIC_GO_1_20 0xfffffff1U

enum {
  TEXT_START_FIELD = 2,    // among the header's words
  MODULE_TEXT_FIELD = 22,  // among the words of runtime.moduledata
  INLINING_TABLE = 2,      // among a function's tables of values by address
  FUNCTION_SLOT_BYTES = 8, // offsets of the code and of the description
};

bool go_table_is_go(const struct elf_image *image) {
  return elf_image_section(image, ".gopclntab") || elf_image_section(image, ".go.buildinfo");
}

static bool read_header(struct go_table *table, uint64_t offset, size_t word) {
  struct cursor cursor = blob_cursor(&table->bytes, offset);
  uint32_t magic = cursor_u32(&cursor);
  if ((magic != MAGIC_GO_1_18 && magic != MAGIC_GO_1_20) || cursor_u16(&cursor) != 0)
    return false;
  table->has_start_lines = magic == MAGIC_GO_1_20;
  table->instruction_bytes = cursor_u8(&cursor);
  if (cursor_u8(&cursor) != word)
    return false;
  table->function_count = cursor_uint(&cursor, word);
  cursor_uint(&cursor, word); // the number of files
  table->text_start = cursor_uint(&cursor, word);
  uint64_t *parts[] = {&table->names, &table->units, &table->files, &table->values,
                       &table->functions};
  for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
    *parts[i] = offset + cursor_uint(&cursor, word);
    if (*parts[i] <= (i ? *parts[i - 1] : offset) || *parts[i] > table->bytes.size)
      return false;
  }
  return table->function_count < (table->bytes.size - table->functions) / FUNCTION_SLOT_BYTES;
}

// Some linkers leave a relocated word zero in the file.
static uint64_t read_relocated_word(struct elf_image *image, uint64_t address) {
  AUTO_BLOB struct blob stored = {0}, relocations = {0};
  elf_image_load_address(image, address, image->word_bytes, &stored);
  struct cursor cursor = blob_cursor(&stored, 0);
  uint64_t value = cursor_uint(&cursor, image->word_bytes);
  if (value)
    return value;
  elf_image_load_section(image, elf_image_section_of_type(image, SHT_RELA), &relocations);
  for (cursor = blob_cursor(&relocations, 0); cursor_left(&cursor);) {
    uint64_t place = cursor_uint(&cursor, image->word_bytes);
    cursor_take(&cursor, image->word_bytes);
    uint64_t addend = cursor_uint(&cursor, image->word_bytes);
    if (place == address)
      return addend;
  }
  return 0;
}

// Not the start of .text, where a C linker puts C code. Go 1.26 took this out of the table's
// header, and gave the runtime's description of the module a section.
static uint64_t find_text_start(struct elf_image *image, uint64_t header_address) {
  const Elf64_Shdr *module = elf_image_section(image, ".go.module");
  size_t word = image->word_bytes;
  return read_relocated_word(image, module ? module->sh_addr + MODULE_TEXT_FIELD * word
                                           : header_address + 8 + TEXT_START_FIELD * word);
}

void go_table_load(struct go_table *table, struct elf_image *image) {
  // A C linker merges the table of a position-independent program into the last of these.
  static const char *const homes[] = {".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"};
  const Elf64_Shdr *section = NULL;
  for (size_t i = 0; !section && i < ARRAY_SIZE(homes); i++)
    section = elf_image_section(image, homes[i]);
  if (!section || elf_image_load_section(image, section, &table->bytes) < 0)
    return;
  size_t word = image->word_bytes;
  for (uint64_t offset = 0; offset < table->bytes.size; offset += word) {
    if (!read_header(table, offset, word))
      continue;
    if (!table->text_start)
      table->text_start = find_text_start(image, section->sh_addr + offset);
    if (table->text_start)
      return;
    break;
  }
  go_table_free(table);
  elf_image_note(image, -EPROTONOSUPPORT);
}

void go_table_free(struct go_table *table) {
  blob_free(&table->bytes);
  *table = (struct go_table){0};
}

static uint32_t read_u32(const struct go_table *table, uint64_t offset) {
  struct cursor cursor = blob_cursor(&table->bytes, offset);
  return cursor_u32(&cursor);
}

// A table is pairs of a zigzag change of value and the length of code that has it. -1 is none.
static int32_t value_at(const struct go_table *table, uint32_t table_offset, uint64_t into_code) {
  struct cursor cursor = blob_cursor(&table->bytes, table->values + table_offset);
  uint32_t value = UINT32_MAX;
  for (uint64_t end = 0; table_offset && cursor_left(&cursor);) {
    uint32_t change = (uint32_t)cursor_varint(&cursor);
    if (!change && end)
      break;
    value += (change >> 1) ^ -(change & 1);
    end += cursor_varint(&cursor) * table->instruction_bytes;
    if (into_code < end)
      return (int32_t)value;
  }
  return -1;
}

static void find_line(const struct go_table *table, struct cursor *function, uint64_t into_code,
                      struct frame_name *frame) {
  cursor_take(function, 3 * 4); // arguments, deferred return, stack sizes
  int32_t file = value_at(table, cursor_u32(function), into_code);
  int32_t line = value_at(table, cursor_u32(function), into_code);
  uint32_t table_count = cursor_u32(function);
  uint64_t unit = cursor_u32(function);
  cursor_take(function, (table->has_start_lines ? 4U : 0U) + 4 + INLINING_TABLE * 4U);
  // The line of inlined code belongs to a function that this table does not name.
  bool is_inlined =
      table_count > INLINING_TABLE && value_at(table, cursor_u32(function), into_code) >= 0;
  if (file < 0 || line < 0 || is_inlined)
    return;
  uint32_t path = read_u32(table, table->units + (unit + (uint64_t)file) * 4);
  frame->file = blob_string(&table->bytes, table->files + path);
  frame->line = (uint32_t)line;
}

bool go_table_find(const struct go_table *table, uint64_t address, bool with_line,
                   struct frame_name *frame) {
  // One more slot follows the last function, and gives its end.
  uint64_t wanted = address - table->text_start, after = 0;
  for (uint64_t end = table->function_count + 1; after < end;) {
    uint64_t middle = after + (end - after) / 2;
    if (read_u32(table, table->functions + middle * FUNCTION_SLOT_BYTES) <= wanted)
      after = middle + 1;
    else
      end = middle;
  }
  if (!after || after > table->function_count)
    return false;
  uint32_t description = read_u32(table, table->functions + after * FUNCTION_SLOT_BYTES - 4);
  struct cursor function = blob_cursor(&table->bytes, table->functions + description);
  uint64_t into_code = wanted - cursor_u32(&function);
  const char *name = blob_string(&table->bytes, table->names + cursor_u32(&function));
  if (function.failed || !name[0])
    return false;
  frame->system_name = name;
  if (with_line)
    find_line(table, &function, into_code, frame);
  return true;
}
