// When llvm-jitlink drops a function, it keeps the later entries of .eh_frame at their old offsets
// modulo 8, and so can leave four stray bytes between two of them. An unwinder stops there.
#pragma once

#include "base/macros.h"

// Makes each such gap a part of the entry before it. Returns true if there was one.
bool padding_absorb(uint8_t *frames, size_t size);
