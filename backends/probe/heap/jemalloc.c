#include "backends/probe/heap/jemalloc.h"

#include "backends/probe/heap/allocators.h"

// Limit: a file's variables that are searched for jemalloc's map of pages. Past it: a missed free
// is found only if its address is used again.
#define LIMIT_HEAP_JEMALLOC_SEARCH_BYTES (8 * MIB)
// Limit: how far into a stretch that jemalloc has freed a page is known to be free. Past it: the
// page counts as in use until jemalloc gives it back.
#define LIMIT_HEAP_JEMALLOC_FREE_BYTES (128 * MIB)

enum {
  PAGE_BITS = 12,
  PAGE_BYTES = 1 << PAGE_BITS,
  LEVEL_BITS = 18, // of each of the map's two
  ROOT_BYTES = 8 << LEVEL_BITS,
  ADDRESS_BITS = 48,
  EXTENT_ALIGNMENT = 64,
  IS_SLAB = 1,
  SMALL_CLASSES = 40,
  NO_CLASS = 232, // or more
  FREE_COUNT_MASK = 1023,
};

struct extent {
  uint64_t bits, address, size, others[5];
  uint64_t free_regions[8]; // of a slab
};

static uint64_t root_offset(uint64_t address) {
  return (address >> (PAGE_BITS + LEVEL_BITS)) % (1U << LEVEL_BITS) * sizeof(uint64_t);
}

// A page that has no extent gives zeroes.
static bool read_extent(const struct heap_reader *reader, uint64_t leaf, uint64_t address,
                        uint64_t *entry, struct extent *extent) {
  *extent = (struct extent){0};
  if (!heap_peek(reader, leaf + (address >> PAGE_BITS) % (1U << LEVEL_BITS) * sizeof *entry, entry,
                 sizeof *entry))
    return false;
  uint64_t at = *entry % (UINT64_C(1) << ADDRESS_BITS) / EXTENT_ALIGNMENT * EXTENT_ALIGNMENT;
  if (at && !heap_peek(reader, at, extent, sizeof *extent))
    return false;
  extent->size = extent->size / PAGE_BYTES * PAGE_BYTES;
  return true;
}

static bool holds(const struct extent *extent, uint64_t address) {
  return address - extent->address < extent->size;
}

void jemalloc_find_root(const struct heap_reader *reader, struct allocator_map *map) {
  uint64_t size = map->data_end - map->data_start, offset = root_offset(map->witness);
  if (map->root || !map->witness || size < ROOT_BYTES)
    return;
  uint64_t first = map->data_start + offset;
  uint64_t last = first + MIN(size - ROOT_BYTES, (uint64_t)LIMIT_HEAP_JEMALLOC_SEARCH_BYTES);
  for (uint64_t page = first / PAGE_BYTES * PAGE_BYTES; page <= last; page += PAGE_BYTES) {
    uint64_t words[PAGE_BYTES / sizeof(uint64_t)], entry;
    struct extent extent;
    if (!heap_peek(reader, page, words, sizeof words))
      continue;
    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
      if (words[i] > PAGE_BYTES && words[i] % EXTENT_ALIGNMENT == 0 &&
          !(words[i] >> ADDRESS_BITS) &&
          read_extent(reader, words[i], map->witness, &entry, &extent) &&
          holds(&extent, map->witness) && entry >> ADDRESS_BITS < NO_CLASS) {
        map->root = page + i * sizeof *words - offset;
        return;
      }
  }
}

// The classes are spaced by 16 bytes, or by 8 as in Redis's own copy. A slab is the fewest pages
// that its regions fill exactly, which tells them apart. 0 if neither fits.
static uint64_t region_size(uint64_t class, uint64_t slab_bytes) {
  for (uint64_t quantum = 16; class < SMALL_CLASSES && quantum >= 8; quantum /= 2) {
    uint64_t size = 8;
    for (uint64_t i = 0; i < class; i++)
      size = heap_size_class(size + 1, quantum, 4);
    if (size * PAGE_BYTES / MIN(size & -size, (uint64_t)PAGE_BYTES) == slab_bytes)
      return size;
  }
  return 0;
}

// The count of free regions moved by two bits in 5.3.
static bool is_consistent(const struct extent *slab, uint64_t regions) {
  uint64_t count = 0;
  for (size_t i = 0; i * 64 < regions; i++)
    count += (uint64_t)__builtin_popcountll(slab->free_regions[i]);
  return count == (slab->bits >> 28 & FREE_COUNT_MASK) ||
         count == (slab->bits >> 26 & FREE_COUNT_MASK);
}

static bool is_free_region(const struct extent *slab, uint64_t region, uint64_t address) {
  uint64_t index = (address - slab->address) / region;
  return is_consistent(slab, slab->size / region) &&
         slab->free_regions[index / 64] >> index % 64 & 1;
}

// 0 if there is none.
static uint64_t read_leaf(const struct heap_reader *reader, const struct allocator_map *map,
                          uint64_t address) {
  uint64_t leaf;
  return map->root && heap_peek(reader, map->root + root_offset(address), &leaf, sizeof leaf) ? leaf
                                                                                              : 0;
}

bool jemalloc_has_freed(const struct heap_reader *reader, const struct allocator_map *map,
                        uint64_t address, uint64_t size) {
  uint64_t leaf = read_leaf(reader, map, address), entry;
  struct extent extent;
  if (!leaf || !read_extent(reader, leaf, address, &entry, &extent))
    return false;
  if (!holds(&extent, address) || entry >> ADDRESS_BITS >= NO_CLASS)
    return true;
  if (!(entry & IS_SLAB))
    return extent.address != address;
  uint64_t region = region_size(entry >> ADDRESS_BITS, extent.size);
  return region && (region < size || (address - extent.address) % region ||
                    is_free_region(&extent, region, address));
}

// Only a slab has entries for all of its pages. Any other extent has them for its first and last. A
// part of the leaf that is not in memory has none.
static uint64_t previous_listed_page(const struct heap_reader *reader, uint64_t leaf,
                                     uint64_t address) {
  uint64_t entries[PAGE_BYTES / sizeof(uint64_t)];
  uint64_t index = (address >> PAGE_BITS) % (1U << LEVEL_BITS);
  for (uint64_t end = index + 1, start;
       end && index + 1 - end < LIMIT_HEAP_JEMALLOC_FREE_BYTES / PAGE_BYTES; end = start) {
    start = (end - 1) / ARRAY_SIZE(entries) * ARRAY_SIZE(entries);
    if (!heap_peek(reader, leaf + start * sizeof *entries, entries,
                   (end - start) * sizeof *entries))
      continue;
    for (uint64_t at = end; at-- > start;)
      if (entries[at - start] % (UINT64_C(1) << ADDRESS_BITS) >= EXTENT_ALIGNMENT)
        return address - (index - at) * PAGE_BYTES;
  }
  return address;
}

struct page_census jemalloc_census(const struct heap_reader *reader,
                                   const struct allocator_map *map, uint64_t address) {
  uint64_t leaf = read_leaf(reader, map, address), entry;
  struct page_census census = {map->root ? sonde_HeapContent_HEAP_CONTENT_LARGE
                                         : sonde_HeapContent_HEAP_CONTENT_UNKNOWN};
  struct extent extent;
  if (!leaf ||
      !read_extent(reader, leaf, previous_listed_page(reader, leaf, address), &entry, &extent) ||
      !holds(&extent, address))
    return census;
  census.is_free = entry >> ADDRESS_BITS >= NO_CLASS;
  if (census.is_free || !(entry & IS_SLAB))
    return census;
  uint64_t region = region_size(entry >> ADDRESS_BITS, extent.size);
  if (!region)
    return (struct page_census){0};
  census.is_free = is_free_region(&extent, region, address);
  if (region <= HEAP_SMALL_BLOCK_BYTES)
    return (struct page_census){sonde_HeapContent_HEAP_CONTENT_SMALL, (uint32_t)region,
                                census.is_free};
  return census;
}
