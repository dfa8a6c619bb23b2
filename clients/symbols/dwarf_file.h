// One file's DWARF, opened with libdw. Left to itself, libdw maps the file and inflates every
// section at once. Here it gets an ELF image in memory whose large sections are filled on demand,
// so whatever leads out of the current unit must go through these functions.
#pragma once

#include "symbols/elf_image.h"
#include <elfutils/libdw.h>

struct dwarf_file;

// Borrows `image`. NULL if it has no usable DWARF. Takes over `shared`, which may be NULL: the
// file into which dwz moved entries and strings.
struct dwarf_file *dwarf_file_open(struct elf_image *image, struct dwarf_file *shared);

// One unit's part of a section of a package, by the section's DW_SECT_ number.
struct dwarf_slice {
  uint64_t offset, size;
};

enum {
  DWARF_SLICE_COUNT = 9
};

// Opens a .dwo file, or with `slices` one unit of a package, as if it were not split from the unit
// of `parent` that has `skeleton` for its root. Only its base address is lost.
struct dwarf_file *dwarf_file_open_split(struct elf_image *image, const struct dwarf_slice *slices,
                                         struct dwarf_file *parent, Dwarf_Die *skeleton);
void dwarf_file_free(struct dwarf_file *file);

// Reads the unit with the given number, in file order, but only as far as its root entry.
bool dwarf_file_peek_unit(struct dwarf_file *file, size_t number, uint64_t *offset,
                          Dwarf_Die *root);
// Reads the whole unit at `offset` of .debug_info.
bool dwarf_file_load_unit(struct dwarf_file *file, uint64_t offset, Dwarf_Die *root);
// Reads a unit's line table. False if it has none.
bool dwarf_file_load_lines(struct dwarf_file *file, Dwarf_Die *root);

// The entry that an attribute of `die` refers to. `target` may be `die`.
bool dwarf_file_follow(struct dwarf_file *file, Dwarf_Die *die, unsigned name, Dwarf_Die *target);
// A string attribute of `die`, valid as long as the file; or NULL.
const char *dwarf_file_string(struct dwarf_file *file, Dwarf_Die *die, unsigned name);
