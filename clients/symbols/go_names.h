// Names, lines and inlined calls from the table of a Go program, which outlives stripping.
#pragma once

#include "elf/go_table.h"
#include "symbols/elf_image.h"

// Zeroed is empty. It must not move once loaded.
struct go_names {
  struct elf_image *image;
  struct go_table table; // reads `bytes`
  struct blob bytes;
  struct memory_source memory;
  uint64_t function_data; // the address from which inline trees count; 0 if they are not wanted or
                          // not found
};

// Borrows `image`, from which inline trees are read as they are needed.
void go_names_load(struct go_names *names, struct elf_image *image, bool with_inlined);
void go_names_free(struct go_names *names);

// Writes the frames at `address`, innermost first, and returns how many. If they do not fit, the
// innermost are left out. The last, the real function, gets only its system name.
size_t go_names_lookup(const struct go_names *names, uint64_t address, bool with_lines,
                       struct frame_name *frames, size_t capacity);
