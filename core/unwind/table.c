#include "unwind/table.h"

#include "unwind/cfi_program.h"
#include <elf.h>

struct unwind_table *unwind_table_new(const struct elf_file *file,
                                      const struct elf_file *debug_file) {
  static uint64_t next_key = 1;
  struct unwind_table *table = calloc(1, sizeof *table);
  if (!table)
    return NULL;
  table->file = file;
  table->debug_file = debug_file;
  uint64_t end;
  if (elf_file_machine(file) == ARCH_ELF_MACHINE &&
      elf_file_code_range(file, &table->code_start, &end))
    table->code_size = MIN(end - table->code_start, LIMIT_UNWIND_CODE_SPAN_BYTES);
  table->first_key = next_key;
  next_key += KEY_SPACE_COUNT * table->code_size;
  return table;
}

void unwind_table_free(struct unwind_table *table) {
  if (!table)
    return;
  cfi_index_close(&table->index);
  free(table);
}

static void table_open(struct unwind_table *table, struct block_cache *blocks) {
  table->is_open = true;
  table->eh_frame.file = table->file;
  struct elf_part header;
  uint64_t address = 0;
  if (!elf_file_segment(table->file, PT_GNU_EH_FRAME, 0, &header))
    return;
  table->is_bad = cfi_index_open(&table->index, blocks, &header, &address) == LOOKUP_BAD ||
                  !elf_file_part_at(table->file, address, &table->eh_frame.part);
}

static enum lookup find_indexed(struct unwind_table *table, struct cfi_reader *reader,
                                uint64_t address, struct row *row) {
  uint64_t fde_address;
  enum lookup found =
      cfi_index_find(&table->index, reader->blocks, address, &fde_address, &row->end);
  if (found != LOOKUP_FOUND)
    return found;
  struct fde fde;
  const struct cfi_section *section = &table->eh_frame;
  if (cfi_entry_read(reader, section, fde_address - section->part.address, &fde) != CFI_ENTRY_FDE ||
      fde.start > address)
    return LOOKUP_BAD;
  if (address >= fde.end) {
    row->start = MAX(row->start, fde.end);
    return LOOKUP_NONE;
  }
  return cfi_program_run(reader, section, &fde, address, row) ? LOOKUP_FOUND : LOOKUP_BAD;
}

enum lookup table_find_row(struct unwind_table *table, struct cfi_reader *reader, uint64_t address,
                           struct row *row) {
  if (!table->is_open)
    table_open(table, reader->blocks);
  row->start = table->code_start;
  row->end = table->code_start + table->code_size;
  enum lookup found = table->is_bad ? LOOKUP_BAD : LOOKUP_NONE;
  if (!table->is_bad && table->index.count)
    found = find_indexed(table, reader, address, row);
  if (found == LOOKUP_BAD) {
    row->start = address;
    row->end = address + 1;
  }
  row->start = MAX(row->start, table->code_start);
  row->end = MIN(row->end, table->code_start + table->code_size);
  return found;
}
