// The names that the client has given to ranges of code.
#pragma once

#include "backends/jit/executor/blocks.h"

// Replaces every name that it overlaps. Returns 0 or -ENOMEM.
int names_add(struct block *block, uint64_t start, uint64_t size, const char *text);
void names_forget(struct block *block);
// NULL if there is none.
const char *names_find(const struct block *block, uint64_t address);
