// The symbols of a running kernel, from the text of its /proc/kallsyms.
#pragma once

#include "base/buffer.h"
#include "symbols/kernel_lookup.h"

// Limit: one line of the kernel's symbols. Past it: it is cut.
#define LIMIT_KERNEL_LINE_BYTES (1 * KIB)

struct kernel_symbol {
  uint64_t start;
  uint64_t name; // an offset into `names`; the empty name marks what is not code
};

// Zeroed is empty.
struct kernel_symbols {
  const struct kernel_symbol *symbols; // by address
  size_t count;
  const char *names;
  size_t names_size;
  uint64_t image_start, image_end; // the kernel's own code, which no loaded module can change

  struct kernel_lookup *lookup; // if set, it names all that lies outside the image

  struct buffer symbol_bytes, name_bytes;
  char line[LIMIT_KERNEL_LINE_BYTES + 1];
  size_t line_size, sorted_count;
  bool is_unsorted;
  void *mapping; // of the cache file that the arrays are in
  size_t mapping_size;
};

void kernel_symbols_free(struct kernel_symbols *symbols);

// Takes the next bytes of the text, cut anywhere. Returns 0 or -ENOMEM.
int kernel_symbols_feed(struct kernel_symbols *symbols, const uint8_t *bytes, size_t size);
// Call after the last bytes, before any lookup.
void kernel_symbols_finish(struct kernel_symbols *symbols);

// NULL if the address is in no listed function. Valid until the next call.
const char *kernel_symbols_lookup(const struct kernel_symbols *symbols, uint64_t address);
