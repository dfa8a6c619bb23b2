// Growth of plain C arrays.
#pragma once

#include <stddef.h>

// Makes `*items` hold at least `wanted` elements. Returns 0, or -ENOMEM with nothing changed.
int array_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size);

#define ARRAY_RESERVE(items, capacity, wanted)                                                     \
  array_reserve(&(items), &(capacity), (wanted), sizeof(__typeof__(*(items))))
