// An object to link, whose own bytes then stand in for the linked code.
#include "fuzz/jit/parts.h"
#include "jit/constructors.h"
#include "jit/placement.h"
#include "jit/small_got.h"
#include <assert.h>
#include <string.h>

void run_objects(const uint8_t *data, size_t size) {
  const uint64_t address = 0x10000;
  AUTO_FREE uint8_t *copy = malloc(size + 1);
  CLEANUP(objects_free) struct objects objects = {0};
  struct error error;
  for (int i = 0; copy && i < 1 + (int)(size % 2); i++)
    objects_add(&objects, memcpy(copy, data, size), size, &error);
  AUTO_BUFFER struct buffer placed = {0}, changed = {0};
  buffer_append(&changed, data, size);
  struct constructors constructors = {0};
  constructors_mark(&constructors, &changed);
  small_got_add(&changed);
  constructors_find(&constructors, changed.data, changed.size);
  buffer_free(&constructors.found);
  placement_find(&objects, address, data, size, &placed);
  const struct placed_function *functions = (const void *)placed.data;
  for (size_t i = 0; i < placed.size / sizeof *functions; i++)
    assert(functions[i].address >= address &&
           functions[i].address + functions[i].size <= address + size);
}
