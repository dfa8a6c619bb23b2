#include "symbols/range_index.h"
#include "base/array.h"
#include <errno.h>

enum {
  RANGES_PER_BUCKET = 8
};

struct range_bucket {
  uint64_t reach; // the highest end of any range in this bucket or an earlier one
  uint32_t first; // in `order`; the bucket ends where the next begins
  bool is_sorted;
};

void range_index_free(struct range_index *index) {
  free(index->ranges);
  free(index->order);
  free(index->buckets);
  *index = (struct range_index){0};
}

int range_index_reserve(struct range_index *index, size_t count) {
  return count >= UINT32_MAX ? -ENOMEM : ARRAY_RESERVE(index->ranges, index->capacity, count);
}

int range_index_add(struct range_index *index, uint64_t start, uint64_t size, uint32_t value) {
  if (index->count == index->capacity && range_index_reserve(index, index->count + 1) < 0)
    return -ENOMEM;
  size = MIN(size, UINT64_MAX - start);
  index->ranges[index->count++] = (struct range){start, (uint32_t)MIN(size, UINT32_MAX), value};
  return 0;
}

static size_t bucket_of(const struct range_index *index, uint64_t address) {
  return (size_t)MIN((address - index->base) >> index->shift, index->bucket_count - 1);
}

static bool deal_into_buckets(struct range_index *index) {
  uint64_t lowest = UINT64_MAX, highest = 0;
  for (size_t i = 0; i < index->count; i++) {
    lowest = MIN(lowest, index->ranges[i].start);
    highest = MAX(highest, index->ranges[i].start);
  }
  index->base = lowest;
  index->shift = 0;
  while ((highest - lowest) >> index->shift > index->count / RANGES_PER_BUCKET + 1)
    index->shift++;
  index->bucket_count = (size_t)((highest - lowest) >> index->shift) + 1;
  AUTO_FREE uint32_t *order = malloc(index->count * sizeof *order);
  struct range_bucket *buckets = order ? calloc(index->bucket_count + 1, sizeof *buckets) : NULL;
  if (!buckets)
    return false;

  for (size_t i = 0; i < index->count; i++) {
    const struct range *range = &index->ranges[i];
    struct range_bucket *bucket = &buckets[bucket_of(index, range->start)];
    bucket->first++;
    bucket->reach = MAX(bucket->reach, range->start + range->size);
  }
  for (size_t i = 1; i <= index->bucket_count; i++) {
    buckets[i].first += buckets[i - 1].first;
    buckets[i].reach = MAX(buckets[i].reach, buckets[i - 1].reach);
  }
  for (size_t i = index->count; i-- > 0;)
    order[--buckets[bucket_of(index, index->ranges[i].start)].first] = (uint32_t)i;
  index->buckets = buckets;
  index->order = order;
  order = NULL;
  return true;
}

// Of ranges with one start, a walk meets first the one that was added first.
static int compare_starts(const void *left, const void *right, void *context) {
  const struct range *ranges = context;
  uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
  if (ranges[a].start != ranges[b].start)
    return ranges[a].start < ranges[b].start ? -1 : 1;
  return (a < b) - (a > b);
}

static void sort_bucket(struct range_index *index, struct range_bucket *bucket) {
  if (bucket->is_sorted)
    return;
  qsort_r(index->order + bucket->first, bucket[1].first - bucket->first, sizeof *index->order,
          compare_starts, index->ranges);
  bucket->is_sorted = true;
}

struct range_walk range_index_walk(struct range_index *index, uint64_t address) {
  struct range_walk walk = {.index = index};
  if (!index->count || (!index->buckets && !deal_into_buckets(index)) || address < index->base)
    return walk;
  walk.bucket = bucket_of(index, address);
  struct range_bucket *bucket = &index->buckets[walk.bucket];
  sort_bucket(index, bucket);
  walk.position = bucket->first;
  for (size_t end = bucket[1].first; walk.position < end;) {
    size_t middle = walk.position + (end - walk.position) / 2;
    if (index->ranges[index->order[middle]].start <= address)
      walk.position = middle + 1;
    else
      end = middle;
  }
  return walk;
}

const struct range *range_walk_next(struct range_walk *walk) {
  struct range_index *index = walk->index;
  if (!walk->position)
    return NULL;
  walk->position--;
  while (walk->position < index->buckets[walk->bucket].first)
    walk->bucket--;
  sort_bucket(index, &index->buckets[walk->bucket]);
  return &index->ranges[index->order[walk->position]];
}

const struct range *range_index_find(struct range_index *index, uint64_t address) {
  struct range_walk walk = range_index_walk(index, address);
  for (const struct range *range; (range = range_walk_next(&walk));) {
    if (range_holds(range, address))
      return range;
    if (index->buckets[walk.bucket].reach <= address)
      break;
  }
  return NULL;
}
