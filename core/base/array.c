#include "base/array.h"

#include "base/macros.h"
#include <errno.h>
#include <string.h>

int array_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size) {
  if (wanted <= *capacity)
    return 0;
  size_t grown = MAX(wanted, MAX(*capacity * 2, 8U));
  void *memory;
  memcpy(&memory, items, sizeof memory);
  memory = reallocarray(memory, grown, item_size);
  if (!memory)
    return -ENOMEM;
  memcpy(items, &memory, sizeof memory);
  *capacity = grown;
  return 0;
}
