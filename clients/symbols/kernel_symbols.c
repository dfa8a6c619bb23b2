#include "symbols/kernel_symbols.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

// Limit: a kernel function's size. Past it: later addresses have no name.
#define LIMIT_KERNEL_FUNCTION_BYTES (256 * KIB)

enum {
  USUAL_TABLE_BYTES = 4 * MIB
};

void kernel_symbols_free(struct kernel_symbols *symbols) {
  buffer_free(&symbols->symbol_bytes);
  buffer_free(&symbols->name_bytes);
  kernel_lookup_free(symbols->lookup);
  if (symbols->mapping)
    munmap(symbols->mapping, symbols->mapping_size);
  *symbols = (struct kernel_symbols){0};
}

// "ADDRESS TYPE NAME", then a tab and "[MODULE]" if it is a module's.
static void add_line(struct kernel_symbols *symbols, char *line) {
  // There are over 100,000 lines, and strtoull is slow.
  char *rest = line;
  uint64_t start = 0;
  for (; isxdigit((unsigned char)*rest); rest++)
    start = start << 4 | (uint64_t)((*rest & 15) + (*rest > '9' ? 9 : 0));
  if (!start || !rest[0] || !rest[1] || !rest[2] || !rest[3])
    return;
  char *name = rest + 3;
  bool is_code = strchr("tTwW", rest[1]);
  if (name[0] == '_' && strcmp(name, "_stext") == 0)
    symbols->image_start = start;
  if (name[0] == '_' && strcmp(name, "_etext") == 0)
    symbols->image_end = start;
  if (start == symbols->image_end || (name[0] == '_' && strcmp(name, "_einittext") == 0))
    is_code = false;

  if (symbols->symbol_bytes.size) {
    struct kernel_symbol *last =
        (struct kernel_symbol *)(void *)(symbols->symbol_bytes.data + symbols->symbol_bytes.size) -
        1;
    symbols->is_unsorted |= start < last->start;
    // Of several names for one address, those with more underscores tend to mark sections.
    const char *last_name = (const char *)symbols->name_bytes.data + last->name;
    if (start == last->start &&
        (!is_code || (last_name[0] && strspn(last_name, "_") <= strspn(name, "_"))))
      return;
    if (start == last->start)
      symbols->symbol_bytes.size -= sizeof *last;
  }
  struct kernel_symbol symbol = {start, symbols->name_bytes.size};
  char *end = strchrnul(name, '\t');
  bool is_in_module = *end;
  *end = 0;
  buffer_append(&symbols->name_bytes, is_code ? name : "", is_code ? (size_t)(end - name) + 1 : 1);
  if (!symbols->name_bytes.failed)
    buffer_append(&symbols->symbol_bytes, &symbol, sizeof symbol);
  if (!is_in_module && !symbols->is_unsorted)
    symbols->sorted_count = symbols->symbol_bytes.size / sizeof symbol;
}

int kernel_symbols_feed(struct kernel_symbols *symbols, const uint8_t *bytes, size_t size) {
  // Room that is never touched costs nothing, and growing into it would copy megabytes.
  if (!symbols->name_bytes.size) {
    buffer_reserve(&symbols->name_bytes, USUAL_TABLE_BYTES);
    buffer_reserve(&symbols->symbol_bytes, USUAL_TABLE_BYTES);
  }
  while (size) {
    const uint8_t *newline = memchr(bytes, '\n', size);
    size_t length = newline ? (size_t)(newline - bytes) : size;
    size_t kept = MIN(length, LIMIT_KERNEL_LINE_BYTES - symbols->line_size);
    memcpy(symbols->line + symbols->line_size, bytes, kept);
    symbols->line_size += kept;
    if (!newline)
      break;
    symbols->line[symbols->line_size] = 0;
    symbols->line_size = 0;
    add_line(symbols, symbols->line);
    bytes += length + 1;
    size -= length + 1;
  }
  return symbols->name_bytes.failed || symbols->symbol_bytes.failed ? -ENOMEM : 0;
}

static int compare_starts(const void *a, const void *b) {
  uint64_t first = ((const struct kernel_symbol *)a)->start,
           second = ((const struct kernel_symbol *)b)->start;
  return (first > second) - (first < second);
}

void kernel_symbols_finish(struct kernel_symbols *symbols) {
  symbols->count = symbols->symbol_bytes.size / sizeof *symbols->symbols;
  struct kernel_symbol *all = (void *)symbols->symbol_bytes.data;
  // The kernel's own symbols come sorted, and on most machines lie below those of its modules.
  size_t sorted = MIN(symbols->sorted_count, symbols->count);
  for (size_t i = sorted; sorted && i < symbols->count; i++)
    sorted = all[i].start < all[sorted - 1].start ? 0 : sorted;
  if (symbols->is_unsorted)
    qsort(all + sorted, symbols->count - sorted, sizeof *all, compare_starts);
  symbols->symbols = all;
  symbols->names = (const char *)symbols->name_bytes.data;
  symbols->names_size = symbols->name_bytes.size;
}

const char *kernel_symbols_lookup(const struct kernel_symbols *symbols, uint64_t address) {
  if (symbols->lookup && (address < symbols->image_start || address >= symbols->image_end))
    return kernel_lookup_name(symbols->lookup, address);
  size_t low = 0, high = symbols->count;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (symbols->symbols[middle].start <= address)
      low = middle + 1;
    else
      high = middle;
  }
  const struct kernel_symbol *symbol = low ? &symbols->symbols[low - 1] : NULL;
  // The file gives no sizes. An address further than this from its symbol is in unlisted code.
  if (!symbol || address - symbol->start >= LIMIT_KERNEL_FUNCTION_BYTES ||
      symbol->name >= symbols->names_size)
    return NULL;
  return symbols->names[symbol->name] ? symbols->names + symbol->name : NULL;
}
