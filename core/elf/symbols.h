// A file's symbol tables. Functions that read return a negative errno on failure, -EAGAIN among
// them, after which the same call may be made again.
#pragma once

#include "elf/elf_file.h"

// Limit: symbols read in one slice. Past it: the search goes on in the next turn.
#define LIMIT_ELF_SYMBOL_SLICE_COUNT 2048U
// Limit: the name of a symbol that is searched for. Past it: it is not found.
#define LIMIT_ELF_SYMBOL_NAME_BYTES 2048U

// Zeroed, it has no symbols.
struct elf_symbols {
  struct file_range entries, names;
  uint64_t count;
  bool is_32_bit, is_arm;
};

// SHT_SYMTAB or SHT_DYNSYM; the latter also from a file with no section headers. Empty if the file
// has none, or is NULL.
int elf_symbols_open(const struct elf_file *file, uint32_t type, struct elf_symbols *symbols);

// Symbol `number` of some entries that have been read.
static inline Elf64_Sym elf_symbols_decode(const struct elf_symbols *symbols, const void *entries,
                                           size_t number) {
  Elf64_Sym wide;
  Elf32_Sym narrow;
  if (LIKELY(!symbols->is_32_bit)) {
    memcpy(&wide, (const char *)entries + number * sizeof wide, sizeof wide);
    return wide;
  }
  memcpy(&narrow, (const char *)entries + number * sizeof narrow, sizeof narrow);
  return (Elf64_Sym){narrow.st_name,
                     narrow.st_info,
                     narrow.st_other,
                     narrow.st_shndx,
                     narrow.st_value & ~(uint32_t)symbols->is_arm, // the Thumb bit
                     narrow.st_size};
}

// Returns whether to go on. `name` has no version.
typedef bool elf_symbol_visitor(void *context, const Elf64_Sym *symbol, const char *name);

// Visits the defined, named symbols from `*position`, which starts at 0. Returns 0 at the end, 1
// if the visitor stopped it, and -EINPROGRESS after a slice.
int elf_symbols_visit(const struct elf_symbols *symbols, uint64_t *position,
                      elf_symbol_visitor *visit, void *context);

// Sets `found[i]` to the defined symbol called `names[i]`. The caller first zeroes `found` and
// `*position`, and repeats the call while it returns -EINPROGRESS. For SHT_DYNSYM it uses the
// file's GNU hash table, if there is one, and is then done in one call.
int elf_symbols_find(const struct elf_file *file, uint32_t type, const char *const *names,
                     size_t count, uint64_t *position, Elf64_Sym *found);
