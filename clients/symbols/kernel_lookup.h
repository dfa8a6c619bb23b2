// Names single addresses of this machine's kernel, through a BPF program. That takes microseconds,
// where printing all of /proc/kallsyms takes longer than the rest of a capture.
#pragma once

#include <stdint.h>

struct kernel_lookup;

// NULL if this user or kernel cannot.
struct kernel_lookup *kernel_lookup_new(void);
void kernel_lookup_free(struct kernel_lookup *lookup);

// Valid until the next call. NULL if the address is in no function.
const char *kernel_lookup_name(struct kernel_lookup *lookup, uint64_t address);
