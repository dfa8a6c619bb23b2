// For AArch64, -fpic, -fpie and -mcmodel=tiny reach the global offset table by relocations that
// llvm-jitlink lacks. Such an object gets a table of its own, as plain data.
#pragma once

#include "base/buffer.h"

// Changes the object in `file`. Returns 1 if it did, 0 if there is no need or no way, or -ENOMEM.
int small_got_add(struct buffer *file);
