// Kernel symbols kept between runs, one file for each boot of a kernel, in the user's cache
// folder. The kernel takes longer to print /proc/kallsyms than all the rest of a capture takes.
// Any failure here only means that it is read again.
#pragma once

#include "symbols/kernel_symbols.h"

// Limit: `/proc/kallsyms`. Past it: the rest is not read.
#define LIMIT_KERNEL_SYMBOL_BYTES (256 * MIB)

// Loads only the symbols of the kernel's own image, as modules come and go.
bool kernel_cache_load(const char *boot_id, struct kernel_symbols *symbols);
void kernel_cache_store(const char *boot_id, const struct kernel_symbols *symbols);
