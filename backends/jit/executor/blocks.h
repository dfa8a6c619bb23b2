// The table of the blocks of memory that the client has reserved.
#pragma once

#include "base/error.h"

struct code_name {
  uint64_t start, end;
  char *text;
};

struct block {
  uint64_t start, size;
  uint64_t mapped_size; // whole pages
  const void *owner;    // NULL for the executor itself
  struct code_name *names;
  size_t name_count, name_capacity;
  uint64_t names_end;    // no name goes past it
  struct image *image;   // that its executable pages are mapped from, or NULL
  bool is_stale;         // its code, names or frames have changed since then
  uint8_t protections[]; // PROT_ bits for each page
};

// Makes room for one blocks_add. Returns 0 or -ENOMEM.
int blocks_reserve(void);
void blocks_add(struct block *block);
void blocks_remove(const struct block *block);

// Finds the first executable pages from `*offset` on. Returns their size, or 0.
uint64_t block_next_code(const struct block *block, uint64_t *offset);

// In order of address. Valid until a block is made or freed.
struct block *const *memory_blocks(size_t *count);
// The block whose pages hold the address, or NULL.
struct block *memory_find(uint64_t address);
// Checks that the range is inside one block, and that its pages have these PROT_ bits.
int memory_check(uint64_t address, uint64_t size, int protections, struct error *error);

static inline uint64_t align_up(uint64_t value, uint64_t alignment) {
  return (value + alignment - 1) & ~(alignment - 1);
}
