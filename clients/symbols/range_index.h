// Address ranges, which may nest or overlap, searched by address. A profile touches few of a
// module's functions, so the ranges are only dealt into buckets, in linear time, and a bucket is
// sorted when a search first enters it. Zeroed is empty. Add every range before the first search.
#pragma once

#include "base/macros.h"

struct range {
  uint64_t start;
  uint32_t size;
  uint32_t value;
};

struct range_index {
  struct range *ranges;
  size_t count, capacity;
  uint32_t *order; // indexes into `ranges`, by bucket
  struct range_bucket *buckets;
  size_t bucket_count;
  uint64_t base;
  unsigned shift;
};

// A walk from an address toward lower ones.
struct range_walk {
  struct range_index *index;
  size_t bucket, position;
};

void range_index_free(struct range_index *index);
// Each returns 0 or -ENOMEM.
int range_index_reserve(struct range_index *index, size_t count);
int range_index_add(struct range_index *index, uint64_t start, uint64_t size, uint32_t value);

// Of the ranges that hold `address`, one that starts last; or NULL.
const struct range *range_index_find(struct range_index *index, uint64_t address);

// Visits the ranges that start at or before `address`, nearest first.
struct range_walk range_index_walk(struct range_index *index, uint64_t address);
const struct range *range_walk_next(struct range_walk *walk);

static inline bool range_holds(const struct range *range, uint64_t address) {
  return address >= range->start && address - range->start < range->size;
}
