// Reserving, protecting and freeing blocks, and who owns each.
#pragma once

#include "backends/jit/executor/blocks.h"
#include "base/table.h"

// Owners under ids that the client chooses.
struct owners {
  const char *noun;
  struct table by_id;
};

int owners_create(struct owners *owners, uint64_t id, struct error *error);
int owners_find(const struct owners *owners, uint64_t id, const void **owner, struct error *error);
// Frees its blocks too.
int owners_destroy(struct owners *owners, uint64_t id, struct error *error);

// A new block is zeroed, readable and writable.
int block_new(const void *owner, uint64_t size, uint64_t alignment, struct block **made,
              struct error *error);
void block_free(struct block *block);
// `offset` and `size` are whole pages.
int block_protect(struct block *block, uint64_t offset, uint64_t size, int protections,
                  struct error *error);
