#include "symbols/symbol_table.h"
#include <errno.h>

// Limit: symbols at one address. Past it: the rest do not compete for its name.
#define LIMIT_SYMBOL_ALIASES 256U

static size_t entry_bytes(const struct symbol_table *table) {
  return table->word_bytes == 8 ? sizeof(Elf64_Sym) : sizeof(Elf32_Sym);
}

size_t symbol_table_count(const struct symbol_table *table) {
  return table->symbols.size / entry_bytes(table);
}

static inline struct symbol decode(const struct symbol_table *table, size_t number) {
  Elf64_Sym entry;
  if (table->word_bytes == 8) {
    memcpy(&entry, table->symbols.data + number * sizeof entry, sizeof entry);
  } else {
    Elf32_Sym narrow;
    memcpy(&narrow, table->symbols.data + number * sizeof narrow, sizeof narrow);
    if (table->machine == EM_ARM)
      narrow.st_value &= ~1U; // the Thumb bit
    entry = (Elf64_Sym){narrow.st_name,  narrow.st_info,  narrow.st_other,
                        narrow.st_shndx, narrow.st_value, narrow.st_size};
  }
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

static int load_from_sections(struct symbol_table *table, struct elf_image *image,
                              const Elf64_Shdr *section) {
  if (section->sh_link >= image->section_count || section->sh_entsize != entry_bytes(table) ||
      image->sections[section->sh_link].sh_type != SHT_STRTAB)
    return -EBADMSG;
  int result = elf_image_load_section(image, section, &table->symbols);
  if (result < 0)
    return result;
  return elf_image_load_section(image, &image->sections[section->sh_link], &table->strings);
}

// The table ends with the chain of the highest bucket, whose last word has its low bit set.
static uint64_t count_by_gnu_hash(struct elf_image *image, uint64_t address) {
  AUTO_BLOB struct blob header = {0}, buckets = {0}, chain = {0};
  elf_image_load_address(image, address, 16, &header);
  struct cursor cursor = blob_cursor(&header, 0);
  uint64_t bucket_count = cursor_u32(&cursor);
  uint64_t first_hashed = cursor_u32(&cursor);
  address += 16 + (uint64_t)cursor_u32(&cursor) * image->word_bytes;
  elf_image_load_address(image, address, bucket_count * 4, &buckets);
  uint64_t last = 0;
  for (cursor = blob_cursor(&buckets, 0); cursor_left(&cursor);) {
    uint64_t first = cursor_u32(&cursor);
    last = MAX(last, first);
  }
  if (last < first_hashed)
    return first_hashed;
  elf_image_load_address(image, address + (bucket_count + last - first_hashed) * 4, 4096, &chain);
  for (cursor = blob_cursor(&chain, 0); cursor_left(&cursor) && !(cursor_u32(&cursor) & 1);)
    last++;
  return last + 1;
}

static uint64_t count_by_hash(struct elf_image *image, uint64_t address) {
  AUTO_BLOB struct blob header = {0};
  elf_image_load_address(image, address, 8, &header);
  struct cursor cursor = blob_cursor(&header, 4);
  return cursor_u32(&cursor);
}

static int load_from_segments(struct symbol_table *table, struct elf_image *image) {
  const Elf64_Phdr *segment = elf_image_segment(image, PT_DYNAMIC);
  AUTO_BLOB struct blob dynamic = {0};
  if (segment)
    elf_image_load(image, segment->p_offset, segment->p_filesz, &dynamic);
  uint64_t symbols = elf_image_dynamic_value(image, &dynamic, DT_SYMTAB);
  uint64_t hash = elf_image_dynamic_value(image, &dynamic, DT_HASH);
  uint64_t gnu_hash = elf_image_dynamic_value(image, &dynamic, DT_GNU_HASH);
  if (!symbols || (!hash && !gnu_hash))
    return 0;
  uint64_t count = hash ? count_by_hash(image, hash) : count_by_gnu_hash(image, gnu_hash);
  int result = elf_image_load_address(image, symbols, count * entry_bytes(table), &table->symbols);
  if (result < 0)
    return result;
  return elf_image_load_address(image, elf_image_dynamic_value(image, &dynamic, DT_STRTAB),
                                elf_image_dynamic_value(image, &dynamic, DT_STRSZ),
                                &table->strings);
}

static int note_code_sections(struct symbol_table *table, const struct elf_image *image) {
  table->code_sections = calloc(image->section_count + 1, sizeof *table->code_sections);
  if (!table->code_sections)
    return -ENOMEM;
  table->section_count = image->section_count;
  for (size_t i = 0; i < image->section_count; i++) {
    const Elf64_Shdr *section = &image->sections[i];
    if (section->sh_flags & SHF_EXECINSTR)
      table->code_sections[i] =
          (struct range){section->sh_addr, (uint32_t)MIN(section->sh_size, UINT32_MAX)};
  }
  return 0;
}

void symbol_table_load(struct symbol_table *table, struct elf_image *image, uint32_t type) {
  if (!image)
    return;
  table->word_bytes = image->word_bytes;
  table->machine = image->machine;
  const Elf64_Shdr *section = elf_image_section_of_type(image, type);
  int result = 0;
  if (section)
    result = load_from_sections(table, image, section);
  else if (type == SHT_DYNSYM && !image->section_count)
    result = load_from_segments(table, image);
  if (result == 0 && table->symbols.size)
    result = note_code_sections(table, image);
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
