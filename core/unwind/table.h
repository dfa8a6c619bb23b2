// A module's sources of unwind rules, tried in order. Nothing is read until it is needed.
#pragma once

#include "unwind/cfi_index.h"
#include "unwind/unwind.h"

// The questions about an address whose answers are cached.
enum key_space {
  KEY_RULE,
  KEY_SPACE_COUNT,
};

struct unwind_table {
  // Each table owns cache keys that no other ever had or will have, so freeing it needs no flush.
  uint64_t first_key;
  uint64_t code_start, code_size;
  const struct elf_file *file, *debug_file;
  bool is_open, is_bad;
  struct cfi_section eh_frame;
  struct cfi_index index;
};

static inline bool table_covers(const struct unwind_table *table, uint64_t address) {
  return address - table->code_start < table->code_size;
}

static inline uint64_t table_key(const struct unwind_table *table, enum key_space space,
                                 uint64_t address) {
  return table->first_key + space * table->code_size + (address - table->code_start);
}

// The row for an address that the table covers. Unless it returns LOOKUP_AGAIN, it sets the row's
// range to addresses that have the same outcome.
enum lookup table_find_row(struct unwind_table *table, struct cfi_reader *reader, uint64_t address,
                           struct row *row);
