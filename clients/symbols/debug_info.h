// Source lines and inlined calls from DWARF. A unit is read when an address first falls in it,
// and a function's inlined calls when one first falls in that.
#pragma once

#include "symbols/module_files.h"

struct debug_info;

// Borrows `files`, and `image`, which is one of them. NULL if there is no usable DWARF.
struct debug_info *debug_info_open(struct elf_image *image, const struct module_files *files,
                                   bool with_lines);
void debug_info_free(struct debug_info *info);

// Writes the frames at `address`, innermost first, and returns how many: 0 if it knows nothing.
// If they do not fit, the innermost are left out. The last is the real function, whose names are
// NULL unless `name_function` is set and it has one. Strings last as long as `info`.
size_t debug_info_lookup(struct debug_info *info, uint64_t address, bool name_function,
                         struct frame_name *frames, size_t capacity);

// Names the function that the source calls where the call returns to `address`, if that is known.
bool debug_info_callee(struct debug_info *info, uint64_t address, struct frame_name *callee);
