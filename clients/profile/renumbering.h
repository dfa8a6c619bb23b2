// What each row of one table has become in another, where equal rows may merge.
#pragma once

#include "base/array.h"
#include <errno.h>
#include <stdint.h>
#include <string.h>

struct renumbering {
  uint32_t *ours;
  size_t count, capacity;
};

static inline int renumbering_append(struct renumbering *numbers, uint32_t ours) {
  if (ARRAY_RESERVE(numbers->ours, numbers->capacity, numbers->count + 1) < 0)
    return -ENOMEM;
  numbers->ours[numbers->count++] = ours;
  return 0;
}

// For rows that are met in any order. Those not yet met have 0, so the caller stores one more.
static inline int renumbering_cover(struct renumbering *numbers, size_t count) {
  if (count <= numbers->count)
    return 0;
  if (ARRAY_RESERVE(numbers->ours, numbers->capacity, count) < 0)
    return -ENOMEM;
  memset(numbers->ours + numbers->count, 0, (count - numbers->count) * sizeof *numbers->ours);
  numbers->count = count;
  return 0;
}
