#include "backends/jit/executor/blocks.h"

#include "backends/jit/executor/state.h"
#include "base/array.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

static struct block **blocks;
static size_t block_count, block_capacity;

struct block *const *memory_blocks(size_t *count) {
  *count = block_count;
  return blocks;
}

// The index of the first block that ends after the address.
static size_t index_of(uint64_t address) {
  size_t low = 0, high = block_count;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (blocks[middle]->start + blocks[middle]->mapped_size <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

struct block *memory_find(uint64_t address) {
  size_t index = index_of(address);
  return index < block_count && blocks[index]->start <= address ? blocks[index] : NULL;
}

int memory_check(uint64_t address, uint64_t size, int protections, struct error *error) {
  const struct block *block = memory_find(address);
  if (!block)
    return ERROR(error, -ERANGE, "0x%" PRIx64 " is in no reserved block", address);
  uint64_t offset = address - block->start, page = server_info.page_size;
  if (offset > block->size || size > block->size - offset)
    return ERROR(error, -ERANGE,
                 "%" PRIu64 " bytes at 0x%" PRIx64 " go past the end of the block of %" PRIu64
                 " bytes at 0x%" PRIx64,
                 size, address, block->size, block->start);
  for (uint64_t at = offset & ~(page - 1); size && at < offset + size; at += page)
    if (protections & ~block->protections[at / page])
      return ERROR(error, -EACCES, "the page at 0x%" PRIx64 " is not %s; call SetProtections",
                   block->start + at,
                   protections & PROT_EXEC    ? "executable"
                   : protections & PROT_WRITE ? "writable"
                                              : "readable");
  return 0;
}

uint64_t block_next_code(const struct block *block, uint64_t *offset) {
  uint64_t page = server_info.page_size;
  while (*offset < block->mapped_size && !(block->protections[*offset / page] & PROT_EXEC))
    *offset += page;
  uint64_t end = *offset;
  while (end < block->mapped_size && (block->protections[end / page] & PROT_EXEC))
    end += page;
  return end - *offset;
}

int blocks_reserve(void) {
  return ARRAY_RESERVE(blocks, block_capacity, block_count + 1);
}

void blocks_add(struct block *block) {
  size_t index = index_of(block->start);
  memmove(&blocks[index + 1], &blocks[index], (block_count++ - index) * sizeof(struct block *));
  blocks[index] = block;
}

void blocks_remove(const struct block *block) {
  size_t index = index_of(block->start);
  memmove(&blocks[index], &blocks[index + 1], (--block_count - index) * sizeof(struct block *));
}
