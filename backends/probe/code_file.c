#include "backends/probe/code_file.h"

#include "elf/symbols.h"
#include "modules/locate.h"
#include <errno.h>

int code_file_open_sources(struct code_file *file, struct elf_source *source,
                           struct elf_source *debug) {
  int result = elf_file_open_source(source, &file->elf);
  if (result < 0)
    return result;
  if (debug)
    elf_file_open_source(debug, &file->debug_elf);
  file->reader.blocks = block_cache_new();
  return (file->table = unwind_table_new(file->elf, file->debug_elf)) ? 0 : -ENOMEM;
}

int code_file_open(struct code_file *file, const struct helper_fds *fds) {
  for (size_t i = 0; i < MIN(fds->count, ARRAY_SIZE(file->fds)); i++)
    file->sources[i] = fd_source_make(file->fds[i] = locate_reopen(fds->all[i]));
  return file->fds[0] <= 0
             ? -EBADF
             : code_file_open_sources(file, &file->sources[0].source,
                                      file->fds[1] > 0 ? &file->sources[1].source : NULL);
}

void code_file_close(struct code_file *file) {
  unwind_table_free(file->table);
  block_cache_free(file->reader.blocks);
  elf_file_free(file->elf);
  elf_file_free(file->debug_elf);
  for (size_t i = 0; i < ARRAY_SIZE(file->fds); i++)
    if (file->fds[i] > 0)
      close(file->fds[i]);
}

static bool take_holder(void *context, const Elf64_Sym *symbol, const char *name UNUSED) {
  struct function_bounds *bounds = context;
  if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC ||
      bounds->start - symbol->st_value >= symbol->st_size)
    return true;
  *bounds = (struct function_bounds){symbol->st_value, symbol->st_value + symbol->st_size};
  return false;
}

static bool take_start(void *context, const Elf64_Sym *symbol, const char *name UNUSED) {
  return ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || symbol->st_value != *(uint64_t *)context;
}

static bool find_in_table(const struct elf_file *elf, uint32_t type, elf_symbol_visitor *visit,
                          void *context) {
  struct elf_symbols symbols;
  uint64_t position = 0;
  int result = elf_symbols_open(elf, type, &symbols);
  if (result == 0)
    while ((result = elf_symbols_visit(&symbols, &position, visit, context)) == -EINPROGRESS)
      continue;
  return result == 1;
}

static bool find_symbol(const struct code_file *file, elf_symbol_visitor *visit, void *context) {
  return find_in_table(file->elf, SHT_SYMTAB, visit, context) ||
         find_in_table(file->debug_elf, SHT_SYMTAB, visit, context) ||
         find_in_table(file->elf, SHT_DYNSYM, visit, context);
}

bool code_file_has_symbol(const struct code_file *file, uint64_t address) {
  return find_symbol(file, take_start, &address);
}

bool code_file_is_in_plt(const struct code_file *file, uint64_t address) {
  const struct elf_file *elf = file->elf;
  for (size_t i = 0; i < elf->section_count; i++)
    if (address - elf->sections[i].sh_addr < elf->sections[i].sh_size &&
        strstr(elf_file_section_name(elf, &elf->sections[i]), "plt"))
      return true;
  return false;
}

bool code_file_find_bounds(struct code_file *file, uint64_t address,
                           struct function_bounds *bounds) {
  *bounds = (struct function_bounds){address};
  if (!table_covers(file->table, address) || code_file_is_in_plt(file, address))
    return false;
  if (table_find_fde_range(file->table, &file->reader, address, &bounds->start, &bounds->end))
    return true;
  struct go_function function;
  if (file->table->go.function_count &&
      go_table_function(&file->table->go, file->reader.blocks, address, &function) == 0) {
    *bounds = (struct function_bounds){function.start, function.end, true, function.flags};
    return true;
  }
  return find_symbol(file, take_holder, bounds);
}

enum stated_frame code_file_frame_at(struct code_file *file, uint64_t address) {
  struct row row;
  enum lookup found = table_covers(file->table, address) ? LOOKUP_AGAIN : LOOKUP_NONE;
  while (found == LOOKUP_AGAIN) {
    file->reader.work = 0;
    found = table_find_row(file->table, &file->reader, QUESTION_RULE, address, &row);
  }
  if (found != LOOKUP_FOUND)
    return STATED_NOTHING;
  return row.cfa.kind == RULE_REGISTER && row.cfa.base == ARCH_SP && !row.cfa.is_address &&
                 row.cfa.offset == (ARCH_HAS_LINK_REGISTER ? 0 : 8)
             ? STATED_NO_FRAME
             : STATED_FRAME;
}
