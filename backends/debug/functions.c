#include "backends/debug/functions.h"

#include "base/text.h"
#include "elf/symbols.h"
#include <errno.h>

struct visitor {
  bool (*visit)(void *context, const struct function *function);
  void *context;
};

static bool symbol_visit(void *context, const Elf64_Sym *symbol, const char *name) {
  const struct visitor *visitor = context;
  if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC)
    return true;
  struct function function;
  function.address = symbol->st_value;
  function.size = symbol->st_size;
  function.is_local = ELF64_ST_BIND(symbol->st_info) == STB_LOCAL;
  TEXT_COPY(function.name, name);
  return visitor->visit(visitor->context, &function);
}

// In the fullest table that the target has.
int functions_visit(const struct module *module, uint64_t *position,
                    bool (*visit)(void *context, const struct function *function), void *context) {
  struct elf_symbols symbols;
  if (module->file.elf && module->file.elf->section_error == -ENOMEM)
    return -ENOMEM;
  elf_symbols_open(module->file.elf, SHT_SYMTAB, &symbols);
  if (!symbols.count)
    elf_symbols_open(module->debug_file.elf, SHT_SYMTAB, &symbols);
  int result = symbols.count ? 0 : elf_symbols_open(module->file.elf, SHT_DYNSYM, &symbols);
  if (result == 0)
    result = elf_symbols_visit(&symbols, position, symbol_visit, &(struct visitor){visit, context});
  return result == -EINPROGRESS || result == -EAGAIN ? -EAGAIN : MAX(result, 0);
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
