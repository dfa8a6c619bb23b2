// The table of functions that Go's runtime needs, and that stripping therefore leaves: pclntab,
// in the forms of Go 1.18 and later.
#pragma once

#include "symbols/elf_image.h"

// Zeroed is empty.
struct go_table {
  struct blob bytes;
  uint64_t function_count, text_start;
  uint64_t names, units, files, values, functions; // offsets in `bytes`
  uint8_t instruction_bytes;
  bool has_start_lines; // Go 1.20 added a field
};

bool go_table_is_go(const struct elf_image *image);
void go_table_load(struct go_table *table, struct elf_image *image);
void go_table_free(struct go_table *table);

// Sets the system name, and on request the file and line, of the function at `address`.
bool go_table_find(const struct go_table *table, uint64_t address, bool with_line,
                   struct frame_name *frame);
