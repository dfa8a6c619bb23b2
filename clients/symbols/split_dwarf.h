// The units that -gsplit-dwarf leaves out of a program: each in a .dwo file, or all in a .dwp.
#pragma once

#include "symbols/dwarf_file.h"
#include "symbols/module_files.h"

// Zeroed, it has opened nothing.
struct split_dwarf {
  bool has_sought_package;
  struct elf_image *package;
  struct blob index; // the package's
};

struct split_unit {
  struct elf_image *image; // NULL for the package
  struct dwarf_file *file;
};

// If `root` is only the skeleton of a unit of `file`, finds the unit itself and sets `*found` to
// its root. The caller frees `unit` in any case.
bool split_dwarf_find(struct split_dwarf *split, const struct module_files *files,
                      struct dwarf_file *file, Dwarf_Die *root, struct split_unit *unit,
                      Dwarf_Die *found);

void split_unit_free(struct split_unit *unit);
// After its units.
void split_dwarf_free(struct split_dwarf *split);
