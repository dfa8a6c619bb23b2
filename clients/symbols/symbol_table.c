#include "symbols/symbol_table.h"
#include "base/text.h"
#include <errno.h>

// Limit: symbols at one address. Past it: the rest do not compete for its name.
#define LIMIT_SYMBOL_ALIASES 256U

size_t symbol_table_count(const struct symbol_table *table) {
  return (size_t)table->layout.count;
}

static inline struct symbol decode(const struct symbol_table *table, size_t number) {
  Elf64_Sym entry = elf_symbols_decode(&table->layout, table->symbols.data, number);
  return (struct symbol){.name = blob_string(&table->strings, entry.st_name),
                         .start = entry.st_value,
                         .size = entry.st_size,
                         .binding = ELF64_ST_BIND(entry.st_info),
                         .type = ELF64_ST_TYPE(entry.st_info),
                         .section = entry.st_shndx};
}

struct symbol symbol_table_get(const struct symbol_table *table, size_t number) {
  return number < symbol_table_count(table) ? decode(table, number) : (struct symbol){.name = ""};
}

static int note_code_sections(struct symbol_table *table, const struct elf_file *file) {
  table->code_sections = calloc(file->section_count + 1, sizeof *table->code_sections);
  if (!table->code_sections)
    return -ENOMEM;
  table->section_count = file->section_count;
  for (size_t i = 0; i < file->section_count; i++) {
    const Elf64_Shdr *section = &file->sections[i];
    if (section->sh_flags & SHF_EXECINSTR)
      table->code_sections[i] =
          (struct range){section->sh_addr, (uint32_t)MIN(section->sh_size, UINT32_MAX)};
  }
  return 0;
}

void symbol_table_load(struct symbol_table *table, struct elf_image *image, uint32_t type) {
  if (!image)
    return;
  const struct elf_symbols *layout = &table->layout;
  int result = elf_symbols_open(image->elf, type, &table->layout);
  if (result == 0 && !layout->count)
    return;
  if (result == 0)
    result = elf_image_load(image, layout->entries.offset, layout->entries.size, &table->symbols);
  if (result == 0)
    result = elf_image_load(image, layout->names.offset, layout->names.size, &table->strings);
  if (result == 0)
    result = note_code_sections(table, image->elf);
  if (elf_image_note(image, result) < 0)
    symbol_table_free(table);
}

void symbol_table_free(struct symbol_table *table) {
  blob_free(&table->symbols);
  blob_free(&table->strings);
  free(table->code_sections);
  range_index_free(&table->index);
  *table = (struct symbol_table){0};
}

static bool section_holds(const struct symbol_table *table, size_t section, uint64_t address) {
  return section < table->section_count && range_holds(&table->code_sections[section], address);
}

// Assembly often leaves out the type. "$x" and its kin mark kinds of bytes on Arm and RISC-V, and
// ".L" and ".annobin" names are the tools' own.
static bool is_code(const struct symbol_table *table, const struct symbol *symbol) {
  if (symbol->section == SHN_UNDEF)
    return false;
  if (symbol->type == STT_FUNC || symbol->type == STT_GNU_IFUNC)
    return true;
  return symbol->type == STT_NOTYPE && section_holds(table, symbol->section, symbol->start) &&
         symbol->name[0] != '$' && symbol->name[0] != '.';
}

static void build_index(struct symbol_table *table) {
  size_t count = symbol_table_count(table);
  if (table->is_indexed || range_index_reserve(&table->index, count) < 0)
    return;
  table->is_indexed = true;
  for (size_t i = 0; i < count; i++) {
    struct symbol symbol = decode(table, i);
    if (!is_code(table, &symbol))
      continue;
    range_index_add(&table->index, symbol.start, symbol.size, (uint32_t)i);
    table->has_local_code |= symbol.binding == STB_LOCAL;
  }
}

// Whether `candidate` is a better name than `current` for the same code.
static bool symbol_is_better(const struct symbol *candidate, const struct symbol *current) {
  if ((candidate->binding == STB_LOCAL) != (current->binding == STB_LOCAL))
    return current->binding == STB_LOCAL;
  if ((candidate->type == STT_NOTYPE) != (current->type == STT_NOTYPE))
    return current->type == STT_NOTYPE;
  size_t ours = strspn(candidate->name, "_"), theirs = strspn(current->name, "_");
  if (ours != theirs)
    return ours < theirs;
  if ((candidate->binding == STB_WEAK) != (current->binding == STB_WEAK))
    return current->binding == STB_WEAK;
  ours = strcspn(candidate->name, "@");
  theirs = strcspn(current->name, "@");
  return ours != theirs ? ours < theirs : strncmp(candidate->name, current->name, ours) < 0;
}

// Chooses among the symbols at `start` that cover at least `min_size` bytes.
static bool choose_alias(struct symbol_table *table, uint64_t start, uint64_t min_size,
                         struct symbol *best) {
  bool found = false;
  struct range_walk walk = range_index_walk(&table->index, start);
  for (size_t i = 0; i < LIMIT_SYMBOL_ALIASES; i++) {
    const struct range *range = range_walk_next(&walk);
    if (!range || range->start != start)
      break;
    struct symbol alias = decode(table, range->value);
    if (alias.size < min_size || !alias.name[0] || alias.name[0] == '@')
      continue;
    bool by_binding = found && table->prefers_global && alias.binding != best->binding;
    if (!found || (by_binding ? alias.binding == STB_GLOBAL : symbol_is_better(&alias, best)))
      *best = alias;
    found = true;
  }
  return found;
}

bool symbol_table_find(struct symbol_table *table, uint64_t address, struct symbol *symbol) {
  build_index(table);
  const struct range *range = range_index_find(&table->index, address);
  return range && choose_alias(table, range->start, address - range->start + 1, symbol);
}

// Nothing in a file marks an alias. In C they are weak, private or versioned.
static bool is_own_function(const struct symbol *symbol) {
  const char *name = symbol->name;
  bool is_mangled = text_starts_with(name, "_Z") || text_starts_with(name, "_R");
  return symbol->type == STT_FUNC && name[0] && !strchr(name, '@') &&
         (is_mangled || (symbol->binding != STB_WEAK && name[0] != '_'));
}

// As fopen64 and parse.localalias are.
static bool is_variant_of(const char *name, const char *plain) {
  const char *rest = text_starts_with(name, plain) ? name + strlen(plain) : NULL;
  return rest && (!*rest || *rest == '.' || strcmp(rest, "64") == 0);
}

static bool may_be_folded(const struct symbol *a, const struct symbol *b) {
  return a->size == b->size && is_own_function(a) && is_own_function(b) &&
         !is_variant_of(a->name, b->name) && !is_variant_of(b->name, a->name);
}

size_t symbol_table_find_folded(struct symbol_table *table, const struct symbol *symbol,
                                const char **names, size_t capacity) {
  struct range_walk walk = range_index_walk(&table->index, symbol->start);
  size_t count = 0;
  for (size_t i = 0; i < LIMIT_SYMBOL_ALIASES && count < capacity; i++) {
    const struct range *range = range_walk_next(&walk);
    if (!range || range->start != symbol->start)
      break;
    struct symbol other = decode(table, range->value);
    if (may_be_folded(symbol, &other))
      names[count++] = other.name;
  }
  return count;
}

bool symbol_table_find_label(struct symbol_table *table, uint64_t address, struct symbol *symbol) {
  build_index(table);
  struct range_walk walk = range_index_walk(&table->index, address);
  const struct range *nearest = range_walk_next(&walk);
  // A label inside a function ends with that function.
  if (!nearest || range_index_find(&table->index, nearest->start) ||
      !choose_alias(table, nearest->start, 0, symbol))
    return false;
  return !table->section_count || section_holds(table, symbol->section, address);
}
