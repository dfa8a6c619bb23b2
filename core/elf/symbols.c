#include "elf/symbols.h"

#include <errno.h>

// Limit: one chain of a GNU hash table. Past it: later symbols are not found.
#define LIMIT_ELF_HASH_CHAIN_COUNT 1024U

enum {
  BATCH_COUNT = 128
};

static size_t entry_bytes(const struct elf_symbols *symbols) {
  return symbols->is_32_bit ? sizeof(Elf32_Sym) : sizeof(Elf64_Sym);
}

struct gnu_hash {
  struct file_range bytes;
  uint32_t bucket_count, first_hashed;
  uint64_t buckets, chains; // offsets; the second is where that of symbol 0 would be
};

static int gnu_hash_open(const struct elf_file *file, uint64_t address, struct gnu_hash *hash) {
  struct elf_part part = {0};
  uint32_t header[4] = {0};
  elf_file_part_at(file, address, &part);
  int result = file_range_read(&part.bytes, 0, header, sizeof header);
  uint64_t buckets = sizeof header + header[2] * (uint64_t)file->word_bytes;
  *hash = (struct gnu_hash){part.bytes, header[0], header[1], buckets,
                            buckets + (header[0] - (uint64_t)header[1]) * 4};
  return result == 0 && !hash->bucket_count ? -EBADMSG : result;
}

// The table ends with the chain of the last bucket that has one. A chain's last word is odd.
static int gnu_hash_count(const struct gnu_hash *hash, uint64_t *count) {
  uint32_t last = 0, word = 0;
  int result = 0;
  for (uint32_t i = 1;
       result == 0 && !last && i <= MIN(hash->bucket_count, LIMIT_ELF_HASH_CHAIN_COUNT); i++)
    result = file_range_read(&hash->bytes, hash->buckets + (hash->bucket_count - i) * UINT64_C(4),
                             &last, 4);
  *count = MAX(last, hash->first_hashed);
  for (; result == 0 && last && !(word & 1) && *count - last < LIMIT_ELF_HASH_CHAIN_COUNT; ++*count)
    result = file_range_read(&hash->bytes, hash->chains + *count * 4, &word, 4);
  return result;
}

static int open_from_segments(const struct elf_file *file, struct elf_symbols *symbols) {
  enum {
    ENTRIES,
    NAMES,
    NAMES_SIZE,
    HASH,
    GNU_HASH,
    TAG_COUNT
  };
  uint64_t values[TAG_COUNT], count = 0;
  int result = elf_file_dynamic_values(
      file, (const uint64_t[]){DT_SYMTAB, DT_STRTAB, DT_STRSZ, DT_HASH, DT_GNU_HASH}, TAG_COUNT,
      values);
  if (result < 0 || !values[ENTRIES] || (!values[HASH] && !values[GNU_HASH]))
    return result;
  struct elf_part entries, names, old_hash = {0};
  struct gnu_hash hash;
  if (!elf_file_part_at(file, values[ENTRIES], &entries) ||
      !elf_file_part_at(file, values[NAMES], &names))
    return -EBADMSG;
  if (values[HASH] && elf_file_part_at(file, values[HASH], &old_hash))
    result = file_range_read(&old_hash.bytes, 4, &count, 4);
  else if ((result = gnu_hash_open(file, values[GNU_HASH], &hash)) == 0)
    result = gnu_hash_count(&hash, &count);
  symbols->entries = entries.bytes;
  symbols->entries.size = MIN(entries.bytes.size, count * entry_bytes(symbols));
  symbols->names = names.bytes;
  symbols->names.size = MIN(names.bytes.size, values[NAMES_SIZE]);
  return result;
}

int elf_symbols_open(const struct elf_file *file, uint32_t type, struct elf_symbols *symbols) {
  *symbols = (struct elf_symbols){0};
  if (!file)
    return 0;
  struct elf_symbols opened = {.is_32_bit = file->word_bytes == 4,
                               .is_arm = file->header.e_machine == EM_ARM};
  const Elf64_Shdr *section = elf_file_section_of_type(file, type);
  int result = type == SHT_DYNSYM && !file->section_count ? open_from_segments(file, &opened) : 0;
  if (section) {
    if (section->sh_link >= file->section_count || section->sh_entsize != entry_bytes(&opened) ||
        file->sections[section->sh_link].sh_type != SHT_STRTAB)
      return -EBADMSG;
    opened.entries = elf_section_part(file, section).bytes;
    opened.names = elf_section_part(file, &file->sections[section->sh_link]).bytes;
  }
  opened.count = opened.entries.size / entry_bytes(&opened);
  if (result == 0)
    *symbols = opened;
  return result;
}

// Names mostly lie in the order of their symbols, so one read serves many.
struct name_window {
  uint64_t start;
  size_t size;
  char bytes[2 * LIMIT_ELF_SYMBOL_NAME_BYTES];
  char name[LIMIT_ELF_SYMBOL_NAME_BYTES];
};

// Sets `window->name`, to "" if there is none that fits.
static int name_read(const struct elf_symbols *symbols, struct name_window *window,
                     uint64_t offset) {
  window->name[0] = 0;
  if (offset >= symbols->names.size)
    return 0;
  uint64_t into = offset - window->start;
  if (into >= window->size || !memchr(window->bytes + into, 0, window->size - into)) {
    window->start = offset;
    window->size = MIN(sizeof window->bytes, symbols->names.size - offset);
    into = 0;
    int result = file_range_read(&symbols->names, offset, window->bytes, window->size);
    if (result < 0)
      return result;
  }
  struct cursor text =
      cursor_make(window->bytes + into, MIN(window->size - into, sizeof window->name));
  const char *name = cursor_string(&text);
  *(char *)mempcpy(window->name, name, strcspn(name, "@")) = 0;
  return 0;
}

static int visit_range(const struct elf_symbols *symbols, uint64_t *position, uint64_t end,
                       elf_symbol_visitor *visit, void *context) {
  struct name_window window;
  window.start = window.size = 0;
  while (*position < end) {
    Elf64_Sym batch[BATCH_COUNT];
    size_t count = MIN(end - *position, BATCH_COUNT), size = entry_bytes(symbols);
    int result = file_range_read(&symbols->entries, *position * size, batch, count * size);
    for (size_t i = 0; i < count && result == 0; i++) {
      Elf64_Sym symbol = elf_symbols_decode(symbols, batch, i);
      bool is_wanted = symbol.st_shndx != SHN_UNDEF && symbol.st_name;
      result = is_wanted ? name_read(symbols, &window, symbol.st_name) : 0;
      *position += result == 0;
      if (result == 0 && is_wanted && window.name[0])
        result = !visit(context, &symbol, window.name);
    }
    if (result)
      return result;
  }
  return 0;
}

int elf_symbols_visit(const struct elf_symbols *symbols, uint64_t *position,
                      elf_symbol_visitor *visit, void *context) {
  uint64_t end = MIN(symbols->count, *position + LIMIT_ELF_SYMBOL_SLICE_COUNT);
  int result = visit_range(symbols, position, end, visit, context);
  return result == 0 && end < symbols->count ? -EINPROGRESS : result;
}

struct search {
  const char *const *names;
  size_t count;
  Elf64_Sym *found;
};

static bool search_visit(void *context, const Elf64_Sym *symbol, const char *name) {
  const struct search *search = context;
  for (size_t i = 0; i < search->count; i++)
    if (search->names[i][0] == name[0] && !search->found[i].st_name &&
        strcmp(search->names[i], name) == 0)
      search->found[i] = *symbol;
  return true;
}

static int gnu_hash_find(const struct gnu_hash *hash, const struct elf_symbols *symbols,
                         struct search *search) {
  uint32_t wanted = 5381, first = 0, word = 0;
  for (const char *at = search->names[0]; *at; at++)
    wanted = wanted * 33 + (uint8_t)*at;
  int result = file_range_read(
      &hash->bytes, hash->buckets + wanted % hash->bucket_count * UINT64_C(4), &first, 4);
  for (uint64_t i = first;
       result == 0 && first && !(word & 1) && i - first < LIMIT_ELF_HASH_CHAIN_COUNT; i++) {
    result = file_range_read(&hash->bytes, hash->chains + i * 4, &word, 4);
    if (result == 0 && (word | 1) == (wanted | 1))
      result = visit_range(symbols, &(uint64_t){i}, i + 1, search_visit, search);
  }
  return result;
}

int elf_symbols_find(const struct elf_file *file, uint32_t type, const char *const *names,
                     size_t count, uint64_t *position, Elf64_Sym *found) {
  struct elf_symbols symbols;
  uint64_t address = 0;
  int result = elf_symbols_open(file, type, &symbols);
  if (result == 0 && symbols.count && type == SHT_DYNSYM)
    result = elf_file_dynamic_values(file, &(uint64_t){DT_GNU_HASH}, 1, &address);
  if (result < 0)
    return result;
  if (!address)
    return elf_symbols_visit(&symbols, position, search_visit,
                             &(struct search){names, count, found});
  struct gnu_hash hash;
  result = gnu_hash_open(file, address, &hash);
  for (; result == 0 && *position < count; *position += result == 0)
    result =
        gnu_hash_find(&hash, &symbols, &(struct search){names + *position, 1, found + *position});
  return result;
}
