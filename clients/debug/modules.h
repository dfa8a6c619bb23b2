// The modules of a debugged process, with their names and DWARF opened on first need.
#pragma once

#include "profile/sources.h"
#include "proto/debug.pb.h"
#include "symbols/module_files.h"
#include "symbols/symbol_table.h"
#include <elfutils/libdw.h>

struct dwarf_copy {
  struct blob bytes;
  Elf *elf;
  Dwarf *dwarf;
};

struct debug_module {
  struct client *client;
  sonde_DebugModule described;
  struct symbol_options options;
  char build_id[ELF_BUILD_ID_MAX_BYTES * 2 + 1];
  bool is_loaded, has_sought_dwarf, has_sought_symbols;
  struct source *source;
  struct dwarf_copy own, shared;
  struct symbol_table symbols, exports;
};

struct debug_module *debug_module_new(struct client *client, const sonde_DebugModule *described,
                                      struct symbol_options symbols);
// The same for a module of a profile stream.
struct debug_module *debug_module_from_recorded(struct client *client,
                                                const struct recorded_module *recorded,
                                                struct symbol_options symbols);
void debug_module_free(struct debug_module *module);

// Reads the module's file, or its separate debug file, through the agent. Returns how many bytes
// there were, or a negative errno.
ssize_t debug_module_read(const struct debug_module *module, bool debug_file, uint64_t offset,
                          void *out, size_t size);

// As module_names_lookup, for any kind of module, and also for NULL.
size_t debug_module_name(struct debug_module *module, uint64_t address, struct frame_name *names,
                         size_t capacity);

// The dynamic loader has private copies of strlen, environ and the like, which nobody means.
bool debug_module_is_loader(const struct debug_module *module);

// The fullest symbol table that it has, which may be empty.
const struct symbol_table *debug_module_symbols(struct debug_module *module);
// Where in memory the variable is that it exports under this name; or 0. Accepts NULL.
uint64_t debug_module_export(struct debug_module *module, const char *name);

// NULL if it has none.
Dwarf *debug_module_dwarf(struct debug_module *module);
// Steps `*unit`, NULL at first, to the next compilation unit.
bool dwarf_next_root(Dwarf *dwarf, Dwarf_CU **unit, Dwarf_Die *root);
// The unit with the module's own `address` in it. Accepts NULL.
bool debug_module_unit(struct debug_module *module, uint64_t address, Dwarf_Die *root);
