// The last resort for a mapped file that cannot be opened by its old name or through map_files, as
// when an ordinary user's library has been renamed, deleted or upgraded.
#pragma once

#include "modules/locate.h"

// Opens the file by its present name or else makes an ELF file of the parts
// that are in the process's memory. That has unwind rules and exported names, but no symbol table,
// and nothing that the process can write. Of `wanted`, only the start, device and inode count.
// Returns a descriptor or a negative errno. For a helper.
int rescue_file(const struct fs_view *view, const struct proc_mapping *wanted);
