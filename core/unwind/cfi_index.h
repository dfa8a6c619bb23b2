// Finds the FDE for an address by binary search of .eh_frame_hdr, in the file.
#pragma once

#include "elf/cfi_entry.h"
#include "unwind/row.h"

struct cfi_index {
  struct elf_part header;
  uint64_t table_offset, count;
  uint8_t encoding;
  // The start address of every `stride`th entry once a search has met it, or 0. The first steps
  // of a search then read nothing.
  uint32_t *memo;
  uint64_t stride;
};

// Sets `*eh_frame` to the address of .eh_frame. LOOKUP_NONE: the header has no usable table.
enum lookup cfi_index_open(struct cfi_index *index, struct block_cache *blocks,
                           const struct elf_part *header, uint64_t *eh_frame);
void cfi_index_close(struct cfi_index *index);

// The address of the last FDE that starts at or before `address`. [`*first`, `*next`) is narrowed
// to the addresses that get the same answer, even from a damaged table.
enum lookup cfi_index_find(struct cfi_index *index, struct block_cache *blocks, uint64_t address,
                           uint64_t *fde_address, uint64_t *first, uint64_t *next);
