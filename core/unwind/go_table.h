// Rules from .gopclntab, which the Go runtime needs and which therefore survives stripping. It
// gives each function's frame size at every address. Go 1.18 and later.
#pragma once

#include "elf/elf_file.h"
#include "unwind/row.h"

// Zeroed, it has no functions.
struct go_table {
  struct file_range bytes;
  uint64_t function_count, text_start;
  uint64_t names_offset, values_offset, functions_offset;
  uint8_t instruction_unit;
  uint8_t flags_offset; // in a function's record
};

// `text_address`, that of .text, serves when the table leaves its own to a relocation. A table in
// another format stays empty.
void go_table_open(struct go_table *table, struct block_cache *blocks,
                   const struct elf_part *section, uint64_t text_address);

// Narrows the row's range in any case, and adds to `*work`.
enum lookup go_table_find(const struct go_table *table, struct block_cache *blocks,
                          uint64_t address, struct row *row, size_t *work);
