#include "backends/debug/functions.h"

#include "loop/loop.h"
#include <elf.h>
#include <errno.h>

enum {
  SYMBOLS_PER_READ = 128,
  USUAL_NAME_BYTES = 128,
};

struct symbols {
  struct elf_part entries, names;
};

// The fullest table that the target has.
static int symbols_choose(const struct module *module, struct symbols *symbols) {
  static const char *const names[] = {".symtab", ".strtab", ".dynsym", ".dynstr"};
  struct elf_part own[ARRAY_SIZE(names)] = {0}, separate[2] = {0};
  int result =
      module->file.elf ? elf_file_sections(module->file.elf, names, ARRAY_SIZE(own), own) : 0;
  if (result == 0 && !own[0].bytes.size && module->debug_file.elf)
    result = elf_file_sections(module->debug_file.elf, names, ARRAY_SIZE(separate), separate);
  const struct elf_part *best = own[0].bytes.size        ? own
                                : separate[0].bytes.size ? separate
                                                         : own + 2;
  *symbols = (struct symbols){best[0], best[1]};
  return result;
}

static bool name_read(struct block_cache *cache, const struct symbols *symbols, uint32_t offset,
                      char name[FUNCTION_NAME_BYTES]) {
  const size_t sizes[] = {USUAL_NAME_BYTES, FUNCTION_NAME_BYTES};
  for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
    struct cursor text =
        block_cache_read_some(cache, &symbols->names.bytes, offset, name, sizes[i]);
    if (cursor_string(&text)[0]) {
      name[strcspn(name, "@")] = 0;
      return true;
    }
  }
  return false;
}

static void cache_free(struct block_cache **cache) {
  if (*cache)
    block_cache_free(*cache);
}

int functions_visit(const struct module *module, uint64_t *position,
                    bool (*visit)(void *context, const struct function *function), void *context) {
  struct symbols symbols;
  CLEANUP(cache_free) struct block_cache *cache = block_cache_new();
  if (!cache || symbols_choose(module, &symbols) < 0)
    return -ENOMEM;
  while (*position < symbols.entries.bytes.size / sizeof(Elf64_Sym)) {
    Elf64_Sym batch[SYMBOLS_PER_READ];
    struct cursor bytes = block_cache_read_some(cache, &symbols.entries.bytes,
                                                *position * sizeof *batch, batch, sizeof batch);
    size_t count = cursor_left(&bytes) / sizeof *batch;
    if (!count)
      break;
    for (const Elf64_Sym *symbol = batch; symbol < batch + count; symbol++) {
      struct function function;
      function.address = symbol->st_value;
      function.size = symbol->st_size;
      function.is_local = ELF64_ST_BIND(symbol->st_info) == STB_LOCAL;
      ++*position;
      if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_shndx != SHN_UNDEF &&
          name_read(cache, &symbols, symbol->st_name, function.name) && !visit(context, &function))
        return 1;
    }
    if (loop_should_yield())
      return -EAGAIN;
  }
  return 0;
}

struct search {
  const char *name;
  uint64_t address;
  struct function *found;
};

static bool search_visit(void *context, const struct function *function) {
  const struct search *search = context;
  if (search->name[0] ? strcmp(function->name, search->name) != 0
                      : search->address - function->address >= function->size)
    return true;
  *search->found = *function;
  return false;
}

int functions_find(const struct module *module, uint64_t *position, const char *name,
                   uint64_t address, struct function *found) {
  return functions_visit(module, position, search_visit, &(struct search){name, address, found});
}
