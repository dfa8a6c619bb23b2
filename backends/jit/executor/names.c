#include "backends/jit/executor/names.h"

#include "backends/jit/executor/image.h"
#include "backends/jit/executor/server.h"
#include "base/array.h"
#include <errno.h>
#include <string.h>

static void names_remove(struct block *block, uint64_t start, uint64_t end) {
  size_t kept = 0;
  for (size_t i = 0; i < block->name_count; i++) {
    if (block->names[i].start < end && block->names[i].end > start)
      free(block->names[i].text);
    else
      block->names[kept++] = block->names[i];
  }
  block->name_count = kept;
}

int names_add(struct block *block, uint64_t start, uint64_t size, const char *text) {
  char *copy = strdup(text);
  if (!copy || ARRAY_RESERVE(block->names, block->name_capacity, block->name_count + 1) < 0) {
    free(copy);
    return -ENOMEM;
  }
  if (start < block->names_end)
    names_remove(block, start, start + size);
  block->names[block->name_count++] = (struct code_name){start, start + size, copy};
  block->names_end = MAX(block->names_end, start + size);
  image_mark_stale(block);
  return 0;
}

void names_forget(struct block *block) {
  names_remove(block, 0, UINT64_MAX);
  free(block->names);
}

const char *names_find(const struct block *block, uint64_t address) {
  for (size_t i = 0; i < block->name_count; i++)
    if (block->names[i].start <= address && address < block->names[i].end)
      return block->names[i].text;
  return NULL;
}

int serve_name_code(const void *message, union jit_reply *reply UNUSED, struct error *error) {
  const sonde_JitNames *request = message;
  const sonde_JitNamedRange *end = request->ranges + request->ranges_count;
  for (const sonde_JitNamedRange *range = request->ranges; range < end; range++) {
    if (!range->size || !range->name[0])
      return ERROR(error, -EINVAL, "a named range needs a name, and a size above 0");
    int result = memory_check(range->address, range->size, 0, error);
    if (result < 0)
      return result;
  }
  for (const sonde_JitNamedRange *range = request->ranges; range < end; range++)
    if (names_add(memory_find(range->address), range->address, range->size, range->name) < 0)
      return ERROR(error, -ENOMEM, "the executor has no memory left for names");
  return 0;
}
