// The last resort for a mapped file that cannot be opened by its old name or through map_files, as
// when an ordinary user's library has been renamed, deleted or upgraded.
#pragma once

#include "modules/locate.h"

// Opens the file by its present name or else, setting `*is_copy`, makes an ELF file of the parts
// that are in the process's memory. That has unwind rules and exported names, but no symbol table,
// and nothing that the process can write. Returns a descriptor or a negative errno.
int rescue_file(const struct viewpoint *viewpoint, uint64_t device, uint64_t inode, bool *is_copy);
