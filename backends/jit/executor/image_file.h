// Writes the ELF file of an image. Its one segment mirrors the addresses from the first of its
// bytes to the last, with holes between them, so nothing in it needs relocating.
#pragma once

#include "backends/jit/executor/blocks.h"

// `blocks` are in order of address. Returns a descriptor or a negative errno. A byte's offset in
// the file is its address minus `*file_base`.
int image_file_make(struct block *const *blocks, size_t count, uint64_t *file_base);
