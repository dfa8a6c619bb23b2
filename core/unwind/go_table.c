#include "unwind/go_table.h"

#include "unwind/cfi_entry.h"
#include "unwind/code.h"

#define MAGIC_1_18 0xfffffff0U
#define MAGIC_1_20 0xfffffff1U

enum {
  FLAG_TOP_FRAME = 1,
  FLAG_WRITES_SP = 2,
  // Two variable-length numbers.
  PAIR_MAX_BYTES = 10,
};

struct function {
  uint64_t start, end;
  uint32_t frame_sizes_offset;
  uint8_t flags;
  char name[24]; // long enough for the names that matter here
};

void go_table_open(struct go_table *table, struct block_cache *blocks,
                   const struct elf_part *section, uint64_t text_address) {
  uint8_t bytes[72];
  struct cursor header = block_cache_read(blocks, &section->bytes, 0, bytes, sizeof bytes);
  struct go_table opened = {.bytes = section->bytes};
  uint32_t magic = cursor_u32(&header);
  cursor_u16(&header);
  opened.instruction_unit = cursor_u8(&header);
  uint8_t pointer_size = cursor_u8(&header);
  opened.function_count = cursor_u64(&header);
  cursor_u64(&header);
  opened.text_start = cursor_u64(&header);
  opened.names_offset = cursor_u64(&header);
  cursor_take(&header, 16);
  opened.values_offset = cursor_u64(&header);
  opened.functions_offset = cursor_u64(&header);
  opened.flags_offset = magic == MAGIC_1_18 ? 37 : 41;
  if (!opened.text_start)
    opened.text_start = text_address;
  if ((magic == MAGIC_1_18 || magic == MAGIC_1_20) && pointer_size == 8 &&
      opened.function_count < UINT32_MAX)
    *table = opened;
}

static enum lookup function_find(const struct go_table *table, struct block_cache *blocks,
                                 uint64_t address, struct function *function, struct row *row) {
  // Pairs of a start address and a record's offset. One more address ends the last function.
  uint8_t bytes[44];
  uint64_t low = 0, high = table->function_count;
  while (high - low > 1) {
    uint64_t middle = low + (high - low) / 2;
    struct cursor entry =
        block_cache_read(blocks, &table->bytes, table->functions_offset + middle * 8, bytes, 4);
    *(table->text_start + cursor_u32(&entry) <= address ? &low : &high) = middle;
    if (entry.failed)
      return LOOKUP_BAD;
  }
  struct cursor entry =
      block_cache_read(blocks, &table->bytes, table->functions_offset + low * 8, bytes, 12);
  function->start = table->text_start + cursor_u32(&entry);
  uint64_t record_offset = table->functions_offset + cursor_u32(&entry);
  function->end = table->text_start + cursor_u32(&entry);
  if (entry.failed)
    return LOOKUP_BAD;
  if (address < function->start || address >= function->end) {
    row_exclude(row, address, function->start, function->end);
    return LOOKUP_NONE;
  }
  struct cursor record =
      block_cache_read(blocks, &table->bytes, record_offset, bytes, table->flags_offset + 1U);
  cursor_u32(&record);
  uint64_t name_offset = table->names_offset + cursor_u32(&record);
  cursor_take(&record, 8);
  function->frame_sizes_offset = cursor_u32(&record);
  cursor_take(&record, table->flags_offset - 20U);
  function->flags = cursor_u8(&record);
  struct cursor name = block_cache_read_some(blocks, &table->bytes, name_offset, function->name,
                                             sizeof function->name - 1);
  return record.failed || name.failed ? LOOKUP_BAD : LOOKUP_FOUND;
}

// The table is a series of pairs: a change of value in zigzag form, and how far that value holds.
static enum lookup frame_size_find(const struct go_table *table, struct block_cache *blocks,
                                   const struct function *function, uint64_t address,
                                   uint32_t *size, struct row *row, size_t *work) {
  uint64_t first = table->values_offset + function->frame_sizes_offset, start = function->start;
  *size = UINT32_MAX;
  for (uint64_t done = 0; function->frame_sizes_offset;) {
    uint8_t bytes[PAIR_MAX_BYTES];
    struct cursor pair =
        block_cache_read_some(blocks, &table->bytes, first + done, bytes, sizeof bytes);
    uint32_t change = (uint32_t)cursor_varint(&pair);
    if (change == 0 && done > 0 && !pair.failed)
      break;
    uint64_t end = start + cursor_varint(&pair) * table->instruction_unit;
    done += (uint64_t)(pair.at - bytes);
    *work += PAIR_MAX_BYTES;
    if (pair.failed || end < start || done > LIMIT_UNWIND_FDE_BYTES / 4)
      return LOOKUP_BAD;
    *size += (change >> 1) ^ -(change & 1);
    if (address < end) {
      row->start = MAX(row->start, start);
      row->end = MIN(row->end, end);
      return *size <= INT32_MAX / 2 ? LOOKUP_FOUND : LOOKUP_BAD;
    }
    start = end;
  }
  row->start = MAX(row->start, start);
  return LOOKUP_NONE;
}

static enum go_frame function_kind(const struct function *function) {
  if (strcmp(function->name, "runtime.asyncPreempt") == 0)
    return GO_FRAME_PREEMPTS;
  if (strcmp(function->name, "runtime.sigpanic") == 0)
    return GO_FRAME_PANICS;
  return function->flags & FLAG_WRITES_SP ? GO_FRAME_WRITES_SP : GO_FRAME_PLAIN;
}

enum lookup go_table_find(const struct go_table *table, struct block_cache *blocks,
                          uint64_t address, struct row *row, size_t *work) {
  if (!table->function_count)
    return LOOKUP_NONE;
  struct function function = {0};
  uint32_t size;
  enum lookup found = function_find(table, blocks, address, &function, row);
  if (found != LOOKUP_FOUND)
    return found;
  row->end = MIN(row->end, function.end);
  found = frame_size_find(table, blocks, &function, address, &size, row, work);
  if (found != LOOKUP_FOUND)
    return found;
  row_clear(row);
  arch_go_frame(row, (int32_t)size, function_kind(&function));
  // mcall abandons its goroutine to run the scheduler. sigtramp ends only Go's own tracebacks.
  if (strcmp(function.name, "runtime.mcall") == 0 ||
      ((function.flags & FLAG_TOP_FRAME) && strcmp(function.name, "runtime.sigtramp") != 0))
    row_set_root(row);
  return LOOKUP_FOUND;
}
