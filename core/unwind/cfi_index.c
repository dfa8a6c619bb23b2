#include "unwind/cfi_index.h"

// Limit: remembered entries of `.eh_frame_hdr`. Past it: a search reads more of the file.
#define LIMIT_UNWIND_SEARCH_MEMO_COUNT 1024U

enum {
  HEADER_VERSION = 1,
  HEADER_MAX_BYTES = 4 + 2 * 10,
  // A search ends with one read of this many entries.
  GROUP_ENTRIES = 64,
  ENTRY_MAX_BYTES = 16,
};

enum lookup cfi_index_open(struct cfi_index *index, struct block_cache *blocks,
                           const struct elf_part *header, uint64_t *eh_frame) {
  uint8_t bytes[HEADER_MAX_BYTES];
  struct cursor cursor = block_cache_read_some(blocks, &header->bytes, 0, bytes, sizeof bytes);
  uint8_t version = cursor_u8(&cursor), pointer_encoding = cursor_u8(&cursor);
  uint8_t count_encoding = cursor_u8(&cursor), encoding = cursor_u8(&cursor);
  struct pointer_bases bases = {.here = header->address + 4, .data = header->address};
  *eh_frame = cfi_pointer_read(&cursor, pointer_encoding, bases);
  if (cursor.failed || version != HEADER_VERSION)
    return LOOKUP_BAD;
  size_t entry_size = 2 * cfi_pointer_size(encoding);
  if (count_encoding == POINTER_OMITTED || encoding == POINTER_OMITTED || entry_size == 0)
    return LOOKUP_NONE;
  bases.here = header->address + (uint64_t)(cursor.at - bytes);
  uint64_t count = cfi_pointer_read(&cursor, count_encoding, bases);
  uint64_t table_offset = (uint64_t)(cursor.at - bytes);
  if (cursor.failed || count > (header->bytes.size - table_offset) / entry_size)
    return LOOKUP_BAD;
  if (count == 0)
    return LOOKUP_NONE;
  *index = (struct cfi_index){
      .header = *header,
      .table_offset = table_offset,
      .count = count,
      .encoding = encoding,
      .stride = MAX(GROUP_ENTRIES, count / LIMIT_UNWIND_SEARCH_MEMO_COUNT + 1),
  };
  index->memo = calloc(count / index->stride + 1, sizeof *index->memo);
  return LOOKUP_FOUND;
}

void cfi_index_close(struct cfi_index *index) {
  free(index->memo);
  *index = (struct cfi_index){0};
}

// Consecutive entries, each a start address and then the address of an FDE.
struct group {
  const struct cfi_index *index;
  struct cursor bytes;
  uint64_t first;
  bool failed;
};

static void group_read(struct group *group, struct block_cache *blocks, uint64_t first,
                       size_t count, uint8_t *storage) {
  const struct cfi_index *index = group->index;
  size_t entry_size = 2 * cfi_pointer_size(index->encoding);
  group->first = first;
  group->bytes =
      block_cache_read(blocks, &index->header.bytes, index->table_offset + first * entry_size,
                       storage, count * entry_size);
}

static uint64_t group_field(struct group *group, uint64_t entry, unsigned field) {
  const struct cfi_index *index = group->index;
  size_t size = cfi_pointer_size(index->encoding);
  struct cursor cursor = group->bytes;
  cursor_take(&cursor, ((entry - group->first) * 2 + field) * size);
  uint64_t base = index->header.address, value;
  if (LIKELY(index->encoding == (POINTER_FROM_DATA | POINTER_SIGNED | POINTER_U32))) {
    value = base + (uint64_t)(int32_t)cursor_u32(&cursor);
  } else {
    uint64_t here = base + index->table_offset + (entry * 2 + field) * size;
    value = cfi_pointer_read(&cursor, index->encoding,
                             (struct pointer_bases){.here = here, .data = base});
  }
  group->failed |= cursor.failed;
  return value;
}

static uint64_t entry_start(struct group *group, struct block_cache *blocks, uint64_t entry,
                            uint8_t *storage) {
  group_read(group, blocks, entry, 1, storage);
  return group_field(group, entry, 0);
}

static uint64_t memo_start(struct group *group, struct block_cache *blocks, uint64_t slot,
                           uint8_t *storage) {
  const struct cfi_index *index = group->index;
  if (index->memo && index->memo[slot])
    return index->header.address + (uint64_t)(int32_t)index->memo[slot];
  uint64_t start = entry_start(group, blocks, slot * index->stride, storage);
  int64_t distance = (int64_t)(start - index->header.address);
  if (index->memo && !group->failed && distance == (int32_t)distance)
    index->memo[slot] = (uint32_t)distance;
  return start;
}

static void narrow(uint64_t start, uint64_t address, uint64_t *first, uint64_t *next) {
  if (start <= address)
    *first = MAX(*first, start);
  else
    *next = MIN(*next, start);
}

enum lookup cfi_index_find(struct cfi_index *index, struct block_cache *blocks, uint64_t address,
                           uint64_t *fde_address, uint64_t *first, uint64_t *next) {
  uint8_t storage[GROUP_ENTRIES * ENTRY_MAX_BYTES];
  struct group group = {.index = index};
  // The answer is in [low, high). The search narrows by the memo, then by single entries if
  // strides are long, and last within one group.
  uint64_t low = 0, high = (index->count - 1) / index->stride + 1;
  while (high - low > 1) {
    uint64_t middle = low + (high - low) / 2, start = memo_start(&group, blocks, middle, storage);
    *(start <= address ? &low : &high) = middle;
    narrow(start, address, first, next);
  }
  low *= index->stride;
  high = MIN(high * index->stride, index->count);
  for (bool is_loaded = false; !is_loaded || high - low > 1;) {
    if (!is_loaded && high - low <= GROUP_ENTRIES) {
      group_read(&group, blocks, low, high - low, storage);
      is_loaded = true;
      continue;
    }
    uint64_t middle = low + (high - low) / 2;
    uint64_t start =
        is_loaded ? group_field(&group, middle, 0) : entry_start(&group, blocks, middle, storage);
    *(start <= address ? &low : &high) = middle;
    narrow(start, address, first, next);
  }
  uint64_t start = group_field(&group, low, 0);
  *fde_address = group_field(&group, low, 1);
  if (group.failed)
    return LOOKUP_BAD;
  narrow(start, address, first, next);
  return start <= address ? LOOKUP_FOUND : LOOKUP_NONE;
}
