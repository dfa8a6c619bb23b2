// One ELF symbol table, searched for the code symbol at an address.
#pragma once

#include "elf/symbols.h"
#include "symbols/elf_image.h"
#include "symbols/range_index.h"

struct symbol {
  const char *name; // as the file has it, perhaps with a version
  uint64_t start, size;
  uint8_t binding, type;
  uint16_t section;
};

// Zeroed is empty.
struct symbol_table {
  struct blob symbols, strings;
  struct elf_symbols layout;
  struct range *code_sections; // by section number; empty for a section that is not code
  size_t section_count;
  struct range_index index;
  bool is_indexed;
  bool has_local_code; // so stripping has hidden no function; known after the first search
  bool prefers_global; // among aliases, take a global name however it is spelled
};

// Loads SHT_SYMTAB or SHT_DYNSYM; the latter also from a file with no section headers. The table
// stays empty if the image is NULL or has none, and on a failure, which the image notes.
void symbol_table_load(struct symbol_table *table, struct elf_image *image, uint32_t type);
void symbol_table_free(struct symbol_table *table);

size_t symbol_table_count(const struct symbol_table *table);
// Any symbol, by its number. Its name is "" if there is none.
struct symbol symbol_table_get(const struct symbol_table *table, size_t number);

// The best name of the innermost function whose size covers `address`.
bool symbol_table_find(struct symbol_table *table, uint64_t address, struct symbol *symbol);

// The other functions that a linker may have folded into the one with this symbol. Leaves out those
// that look like its aliases. Returns how many it wrote.
size_t symbol_table_find_folded(struct symbol_table *table, const struct symbol *symbol,
                                const char **names, size_t capacity);

// The label, a symbol with no size, that `address` follows in the same section with no other
// symbol between them. The caller decides how far a label reaches.
bool symbol_table_find_label(struct symbol_table *table, uint64_t address, struct symbol *symbol);
