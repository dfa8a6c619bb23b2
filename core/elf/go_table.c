#include "elf/go_table.h"

#include <errno.h>

// Limit: a Go function's table of values by address. Past it: it counts as malformed.
#define LIMIT_GO_VALUES_BYTES (256 * KIB)

#define MAGIC_1_18 0xfffffff0U // the next is that of Go 1.20

enum {
  SEARCH_SLICE_BYTES = 48 * KIB, // a whole number of records of each size
  PAIR_MAX_BYTES = 10,           // two variable-length numbers
  SLOT_BYTES = 8,                // a function's offsets of its code and of its description
  // Among a function's tables of values, and among its data.
  INLINED_CALLS_TABLE = 2,
  INLINE_TREE_DATA = 3,
  // Among the words of the header after its first 8 bytes, and of runtime.moduledata.
  HEADER_TEXT_WORD = 2,
  MODULE_TEXT_WORD = 22,
  MODULE_FUNCTION_DATA_WORD = 40, // two fewer before Go 1.20
};

bool elf_file_is_go(const struct elf_file *file) {
  return elf_file_section(file, ".gopclntab") || elf_file_section(file, ".go.buildinfo");
}

// Records of `words` words, one of which must have a value.
struct pattern {
  size_t words, word;
  uint64_t value, ignored_bits;
};

// Moves `*offset` to the next such record, and copies it. -ENOENT, or -EINPROGRESS after a slice.
static int search(const struct elf_file *file, const Elf64_Shdr *section, struct pattern pattern,
                  uint64_t *offset, uint64_t record[3]) {
  struct file_range range = elf_section_part(file, section).bytes;
  uint8_t bytes[SEARCH_SLICE_BYTES];
  size_t size = *offset < range.size ? MIN(sizeof bytes, range.size - *offset) : 0;
  int result = size ? file_range_read(&range, *offset, bytes, size) : -ENOENT;
  if (result < 0)
    return result;
  for (struct cursor rest = cursor_make(bytes, size); cursor_left(&rest);
       *offset += pattern.words * file->word_bytes) {
    for (size_t i = 0; i < pattern.words; i++)
      record[i] = cursor_uint(&rest, file->word_bytes);
    if ((record[pattern.word] & ~pattern.ignored_bits) == pattern.value)
      return 0;
  }
  return -EINPROGRESS;
}

// Some linkers leave a relocated word zero in the file.
static int read_pointer(const struct elf_file *file, uint64_t address, uint64_t *searched,
                        uint64_t *value) {
  struct elf_part part = {0};
  uint64_t relocation[3] = {0};
  *value = 0;
  elf_file_part_at(file, address, &part);
  int result = file_range_read(&part.bytes, 0, value, file->word_bytes);
  if (result < 0 || *value)
    return result;
  result = search(file, elf_file_section_of_type(file, SHT_RELA), (struct pattern){3, 0, address},
                  searched, relocation);
  *value = result == 0 ? relocation[2] : 0;
  return result;
}

// -ENOENT if there is no header at the start of the table's part.
static int read_header(struct go_table *table, size_t word) {
  uint8_t bytes[8 + 8 * sizeof(uint64_t)];
  int result = table->part.bytes.size < sizeof bytes
                   ? -ENOENT
                   : file_range_read(&table->part.bytes, 0, bytes, sizeof bytes);
  if (result < 0)
    return result;
  struct cursor header = cursor_make(bytes, sizeof bytes);
  uint64_t magic = cursor_uint(&header, 6);
  table->is_1_18 = magic == MAGIC_1_18;
  table->instruction_bytes = cursor_u8(&header);
  table->word_bytes = cursor_u8(&header);
  table->function_count = cursor_uint(&header, word);
  cursor_uint(&header, word); // the number of files
  table->text_start = cursor_uint(&header, word);
  uint64_t *parts[] = {&table->names, &table->units, &table->files, &table->values,
                       &table->functions};
  bool is_sound = magic >> 1 == MAGIC_1_18 >> 1 && table->word_bytes == word;
  for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
    *parts[i] = cursor_uint(&header, word);
    is_sound &= *parts[i] >= (i ? *parts[i - 1] : 1) && *parts[i] <= table->part.bytes.size;
  }
  return is_sound &&
                 table->function_count < (table->part.bytes.size - table->functions) / SLOT_BYTES
             ? 0
             : -ENOENT;
}

static int find_header(struct go_table *table, const struct elf_file *file) {
  // A C linker merges the table of a position-independent file into the last of these.
  static const char *const homes[] = {".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"};
  const Elf64_Shdr *section = NULL;
  size_t tried = 0;
  while (!section && tried < ARRAY_SIZE(homes))
    section = elf_file_section(file, homes[tried++]);
  bool is_merged = tried == ARRAY_SIZE(homes);
  struct pattern magic = {1, 0, MAGIC_1_18, UINT64_MAX << 48 | 1};
  uint64_t record[3];
  int result = is_merged ? search(file, section, magic, &table->header_search, record) : 0;
  if (result < 0)
    return result;
  table->part = elf_section_part(file, section);
  table->part.address += table->header_search;
  table->part.bytes.offset += table->header_search;
  table->part.bytes.size -= table->header_search;
  result = read_header(table, file->word_bytes);
  if (result != -ENOENT || !is_merged)
    return result;
  table->header_search += file->word_bytes;
  return -EINPROGRESS;
}

// Go's code does not start where .text does, as a C linker puts C code there. Go 1.26 took its
// address out of the table's header, and gave the runtime's description of the module a section.
int go_table_open(struct go_table *table, const struct elf_file *file) {
  if (!elf_file_is_go(file))
    return 0;
  const Elf64_Shdr *module = elf_file_section(file, ".go.module");
  size_t word = file->word_bytes;
  int result = find_header(table, file);
  if (result == 0 && !table->text_start)
    result = read_pointer(file,
                          module ? module->sh_addr + MODULE_TEXT_WORD * word
                                 : table->part.address + 8 + HEADER_TEXT_WORD * word,
                          &table->relocation_search, &table->text_start);
  if (result < 0)
    table->function_count = 0;
  return result == -ENOENT ? -EPROTONOSUPPORT : result;
}

static int search_all(const struct elf_file *file, const Elf64_Shdr *section,
                      struct pattern pattern, uint64_t *offset, uint64_t record[3]) {
  int result;
  while ((result = search(file, section, pattern, offset, record)) == -EINPROGRESS)
    continue;
  return result;
}

// The description of the module begins with the table's address.
static int find_module(const struct go_table *table, const struct elf_file *file,
                       uint64_t *address) {
  const Elf64_Shdr *section = elf_file_section(file, ".go.module");
  uint64_t offset = 0, record[3] = {0};
  int result = 0;
  if (!section) {
    section = elf_file_section(file, ".noptrdata");
    result =
        search_all(file, section, (struct pattern){1, 0, table->part.address}, &offset, record);
  }
  if (result == 0) {
    *address = section->sh_addr + offset;
    return 0;
  }
  result = search_all(file, elf_file_section_of_type(file, SHT_RELA),
                      (struct pattern){3, 2, table->part.address}, &(uint64_t){0}, record);
  *address = record[0];
  return result;
}

int go_table_find_function_data(const struct go_table *table, const struct elf_file *file,
                                uint64_t *address) {
  const size_t words[] = {MODULE_TEXT_WORD, MODULE_FUNCTION_DATA_WORD - (table->is_1_18 ? 2 : 0)};
  uint64_t module = 0, values[ARRAY_SIZE(words)] = {0};
  int result = find_module(table, file, &module);
  for (size_t i = 0; i < ARRAY_SIZE(words) && result == 0; i++) {
    uint64_t searched = 0;
    do
      result = read_pointer(file, module + words[i] * file->word_bytes, &searched, &values[i]);
    while (result == -EINPROGRESS);
  }
  *address = values[1];
  return result == 0 && values[0] != table->text_start ? -EPROTONOSUPPORT : result;
}

// `otherwise` if it cannot be read.
static uint32_t read_u32(const struct go_table *table, struct block_cache *blocks, uint64_t offset,
                         uint32_t otherwise) {
  uint32_t value;
  return block_cache_read(blocks, &table->part.bytes, offset, &value, sizeof value).failed
             ? otherwise
             : value;
}

uint64_t go_table_start(const struct go_table *table, uint64_t number) {
  return table->text_start + read_u32(table, NULL, table->functions + number * SLOT_BYTES, 0);
}

int go_table_function(const struct go_table *table, struct block_cache *blocks, uint64_t address,
                      struct go_function *function) {
  const struct file_range *range = &table->part.bytes;
  *function = (struct go_function){0};
  if (!table->function_count)
    return -ENOENT;
  uint8_t bytes[44];
  uint64_t low = 0, high = table->function_count;
  while (high - low > 1) {
    uint64_t middle = low + (high - low) / 2;
    struct cursor slot =
        block_cache_read(blocks, range, table->functions + middle * SLOT_BYTES, bytes, 4);
    *(table->text_start + cursor_u32(&slot) <= address ? &low : &high) = middle;
    if (slot.failed)
      return -EBADMSG;
  }
  // One more address follows the last slot.
  struct cursor slot =
      block_cache_read(blocks, range, table->functions + low * SLOT_BYTES, bytes, 12);
  function->start = table->text_start + cursor_u32(&slot);
  uint64_t offset = table->functions + cursor_u32(&slot), size = table->is_1_18 ? 40 : 44;
  function->end = table->text_start + cursor_u32(&slot);
  if (slot.failed || address < function->start || address >= function->end)
    return slot.failed ? -EBADMSG : -ENOENT;
  struct cursor record = block_cache_read(blocks, range, offset, bytes, size);
  cursor_u32(&record);
  function->name = table->names + cursor_u32(&record);
  cursor_take(&record, 8); // of the arguments and of a deferred return
  function->frame_sizes = cursor_u32(&record);
  function->files = cursor_u32(&record);
  function->lines = cursor_u32(&record);
  uint64_t table_count = cursor_u32(&record), tables = offset + size;
  function->unit = cursor_u32(&record);
  cursor_take(&record, table->is_1_18 ? 1 : 5); // any first line, and an id
  function->flags = (uint8_t)cursor_u16(&record);
  bool has_tree = cursor_u8(&record) > INLINE_TREE_DATA && table_count > INLINED_CALLS_TABLE;
  function->inlined_calls =
      has_tree ? read_u32(table, blocks, tables + INLINED_CALLS_TABLE * UINT64_C(4), 0) : 0;
  function->inline_tree =
      has_tree ? read_u32(table, blocks, tables + (table_count + INLINE_TREE_DATA) * 4, UINT32_MAX)
               : UINT32_MAX;
  return record.failed ? -EBADMSG : 0;
}

// A table is a series of pairs: a change of value in zigzag form, and how far that value holds.
bool go_table_value(const struct go_table *table, struct block_cache *blocks,
                    const struct go_function *function, uint32_t values, uint64_t address,
                    struct go_value *value) {
  uint32_t now = UINT32_MAX;
  *value = (struct go_value){-1, function->start, function->end};
  while (values) {
    uint8_t bytes[PAIR_MAX_BYTES];
    struct cursor pair =
        block_cache_read_some(blocks, &table->part.bytes,
                              table->values + values + value->bytes_read, bytes, sizeof bytes);
    uint32_t change = (uint32_t)cursor_varint(&pair);
    if (change == 0 && value->bytes_read && !pair.failed)
      break;
    uint64_t end = value->start + cursor_varint(&pair) * table->instruction_bytes;
    value->bytes_read += (size_t)(pair.at - bytes);
    if (pair.failed || end < value->start || value->bytes_read > LIMIT_GO_VALUES_BYTES)
      return false;
    now += (change >> 1) ^ -(change & 1);
    if (address < end) {
      value->value = (int32_t)now;
      value->end = MIN(value->end, end);
      break;
    }
    value->start = end;
  }
  return true;
}

uint64_t go_table_path(const struct go_table *table, const struct go_function *function,
                       int32_t file) {
  uint32_t offset =
      file < 0
          ? UINT32_MAX
          : read_u32(table, NULL, table->units + (function->unit + (uint64_t)file) * 4, UINT32_MAX);
  return offset == UINT32_MAX ? UINT64_MAX : table->files + offset;
}

bool go_table_inlined_call(const struct go_table *table, const struct go_function *function,
                           const struct file_range *tree, int32_t index,
                           struct go_inlined_call *call) {
  uint32_t fields[2]; // the name, and the call's distance from the function's start
  uint64_t offset = table->is_1_18 ? (uint64_t)index * 20 + 12 : (uint64_t)index * 16 + 4;
  if (index < 0 || file_range_read(tree, offset, fields, sizeof fields) < 0)
    return false;
  *call = (struct go_inlined_call){table->names + fields[0], function->start + fields[1]};
  return fields[0] && call->name < table->units && call->address < function->end;
}
