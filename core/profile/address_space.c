#include "profile/address_space.h"

#include "base/array.h"
#include "base/text.h"
#include <errno.h>

// Limit: executable mappings of a process. Past it: counted as `mappings_dropped`.
#define LIMIT_PROCESS_MAPPINGS (16 * KIB)

struct address_space {
  unsigned references;
  struct region *regions; // sorted, and disjoint
  size_t count, capacity;
};

struct address_space *address_space_ref(struct address_space *space) {
  if (space)
    space->references++;
  return space;
}

void address_space_unref(struct address_space *space) {
  if (!space || --space->references)
    return;
  for (size_t i = 0; i < space->count; i++)
    module_unref(space->regions[i].module);
  free(space->regions);
  free(space);
}

// The first region that ends after `address`.
static size_t first_after(const struct address_space *space, uint64_t address) {
  size_t low = 0, high = space->count;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (space->regions[middle].unwind.end <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

struct region *address_space_find(struct address_space *space, uint64_t address) {
  if (!space)
    return NULL;
  size_t index = first_after(space, address);
  return index < space->count && space->regions[index].unwind.start <= address
             ? &space->regions[index]
             : NULL;
}

// Makes the space this process's alone, with room for a split and an insertion.
static int make_writable(struct address_space **space) {
  struct address_space *old = *space;
  if (old && old->references == 1)
    return ARRAY_RESERVE(old->regions, old->capacity, old->count + 2);
  size_t count = old ? old->count : 0;
  struct address_space *copy = calloc(1, sizeof *copy);
  if (!copy || ARRAY_RESERVE(copy->regions, copy->capacity, count + 2) < 0) {
    free(copy);
    return -ENOMEM;
  }
  copy->references = 1;
  for (; copy->count < count; copy->count++) {
    copy->regions[copy->count] = old->regions[copy->count];
    module_ref(copy->regions[copy->count].module);
  }
  address_space_unref(old);
  *space = copy;
  return 0;
}

static void insert_at(struct address_space *space, size_t index, struct region region) {
  memmove(&space->regions[index + 1], &space->regions[index],
          (space->count++ - index) * sizeof region);
  space->regions[index] = region;
}

static void region_cut_start(struct region *region, uint64_t start) {
  region->offset += start - region->unwind.start;
  region->unwind.start = start;
}

// Returns the index at which the range now belongs.
static size_t unmap(struct address_space *space, uint64_t start, uint64_t end) {
  size_t first = first_after(space, start);
  if (first < space->count && space->regions[first].unwind.start < start) {
    struct region rest = space->regions[first];
    space->regions[first++].unwind.end = start;
    if (rest.unwind.end > end && space->count < LIMIT_PROCESS_MAPPINGS) {
      region_cut_start(&rest, end);
      module_ref(rest.module);
      insert_at(space, first, rest);
    }
  }
  size_t last = first;
  for (; last < space->count && space->regions[last].unwind.end <= end; last++)
    module_unref(space->regions[last].module);
  if (last < space->count && space->regions[last].unwind.start < end)
    region_cut_start(&space->regions[last], end);
  memmove(&space->regions[first], &space->regions[last],
          (space->count - last) * sizeof *space->regions);
  space->count -= last - first;
  return first;
}

static bool mapping_is_anonymous(const struct proc_mapping *mapping) {
  if (strcmp(mapping->path, "[vdso]") == 0)
    return false;
  // Shared anonymous memory has a file behind it, by one of these names.
  return mapping->path[0] != '/' || !mapping->inode ||
         text_starts_with(mapping->path, "/dev/zero") || text_starts_with(mapping->path, "/SYSV") ||
         text_starts_with(mapping->path, "/anon_hugepage");
}

int address_space_map(struct address_space **space, const struct viewpoint *viewpoint,
                      const struct proc_mapping *mapping) {
  struct region region = {.unwind = {.start = mapping->start, .end = mapping->end},
                          .offset = mapping->offset,
                          .is_anonymous = mapping_is_anonymous(mapping)};
  // JIT compilers change the protection of their pages all the time.
  const struct region *around = address_space_find(*space, mapping->start);
  if (region.is_anonymous && around && around->is_anonymous && around->unwind.end >= mapping->end)
    return 0;
  if (make_writable(space) < 0) {
    address_space_unref(*space);
    *space = NULL;
    return -ENOMEM;
  }
  // Before the unmapping, which may drop the last reference to a file that has no name any more.
  if (!region.is_anonymous)
    region.module = module_for_mapping(viewpoint, mapping);
  size_t index = unmap(*space, mapping->start, mapping->end);
  if ((*space)->count >= LIMIT_PROCESS_MAPPINGS || (!region.is_anonymous && !region.module)) {
    module_unref(region.module);
    return -ENOSPC;
  }
  insert_at(*space, index, region);
  return 0;
}
