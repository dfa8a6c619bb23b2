#include "jit/constructors.h"

#include "base/text.h"
#include "jit/object_file.h"
#include <errno.h>
#include <sys/random.h>

struct trailer {
  uint64_t marker[2];
  uint64_t first_rank, count;
};

// A section's name ends with its priority, if it has one.
static uint64_t priority_of(const struct object *object, const Elf64_Shdr *array) {
  const char *dot = strrchr(object_string(object, object->header.e_shstrndx, array->sh_name), '.');
  uint64_t priority;
  return dot && text_to_u64(dot + 1, UINT16_MAX, &priority) == 0 ? priority : UINT16_MAX + 1;
}

int constructors_mark(struct constructors *constructors, struct buffer *file) {
  CLEANUP(object_close) struct object object = object_open(file);
  if (!object.symbols)
    return file->failed ? -ENOMEM : 0;
  if (!constructors->count && getrandom(constructors->marker, sizeof constructors->marker, 0) < 0)
    return -errno;

  uint32_t names_index = object_section(&object, object.symbols)->sh_link;
  uint64_t names_size = object_section(&object, names_index)->sh_size, file_size = file->size;
  AUTO_BUFFER struct buffer symbols = {0}, names = {0};
  for (uint16_t i = 0; i < object.header.e_shnum; i++) {
    Elf64_Shdr array = *object_section(&object, i);
    if (array.sh_type != SHT_INIT_ARRAY || array.sh_size < sizeof(uint64_t) ||
        array.sh_size > file_size || object_contents(&object, &array).failed)
      continue;
    struct trailer trailer = {{constructors->marker[0], constructors->marker[1]},
                              priority_of(&object, &array) << 32 | constructors->count,
                              array.sh_size / sizeof(uint64_t)};
    object_extend_section(&object, i, &trailer, sizeof trailer);
    Elf64_Sym symbol = {(uint32_t)(names_size + names.size), ELF64_ST_INFO(STB_GLOBAL, STT_OBJECT),
                        .st_shndx = i};
    buffer_append(&symbols, &symbol, sizeof symbol);
    buffer_printf(&names, "sonde.constructors.%u", constructors->count);
    buffer_append_byte(&names, 0);
    constructors->count += (uint32_t)trailer.count;
  }
  if (symbols.size) {
    object_extend_section(&object, object.symbols, symbols.data, symbols.size);
    object_extend_section(&object, names_index, names.data, names.size);
    object_store_headers(&object);
  }
  return file->failed || symbols.failed || names.failed ? -ENOMEM : symbols.size != 0;
}

void constructors_find(struct constructors *constructors, const uint8_t *bytes, size_t size) {
  struct cursor all = cursor_make(bytes, size);
  for (const uint8_t *at = all.at;
       constructors->count &&
       (at = memmem(at, (size_t)(all.end - at), constructors->marker, sizeof constructors->marker));
       at++) {
    struct trailer trailer = {0};
    size_t offset = (size_t)(at - all.at);
    if (size - offset >= sizeof trailer)
      memcpy(&trailer, at, sizeof trailer);
    for (uint64_t i = 0; trailer.count <= offset / sizeof(uint64_t) && i < trailer.count; i++) {
      struct constructor found = {trailer.first_rank + i};
      memcpy(&found.address, at - (trailer.count - i) * sizeof(uint64_t), sizeof found.address);
      buffer_append(&constructors->found, &found, sizeof found);
    }
  }
}

static int compare_ranks(const void *left, const void *right) {
  const struct constructor *a = left, *b = right;
  return (a->rank > b->rank) - (a->rank < b->rank);
}

const struct constructor *constructors_sorted(struct constructors *constructors, size_t *count) {
  *count = constructors->found.size / sizeof(struct constructor);
  if (*count)
    qsort(constructors->found.data, *count, sizeof(struct constructor), compare_ranks);
  return (const void *)constructors->found.data;
}
