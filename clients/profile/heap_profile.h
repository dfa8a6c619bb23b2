// Profiles of memory. A whole one has a row for each allocation and each free, with bytes for a
// count and objects for events; that is what a .sonde file holds. What is shown is one value of it:
// an ordinary profile, which keeps the whole one's rows for the formats that have a place for them.
#pragma once

#include "base/error.h"
#include "profile/profile.h"

// The `count_name` of a whole one.
#define HEAP_COUNT_NAME "heap_space"

// The states of its rows. A free has the thread and the stack of its allocation.
#define HEAP_STATE_HELD "held"           // allocated then, and never freed
#define HEAP_STATE_ALLOCATED "allocated" // and freed later
#define HEAP_STATE_FREED "freed"

// In pprof's usual order.
enum heap_value {
  HEAP_ALLOC_OBJECTS,
  HEAP_ALLOC_SPACE,
  HEAP_INUSE_OBJECTS,
  HEAP_INUSE_SPACE,
  HEAP_VALUES,
};

const char *heap_value_name(enum heap_value value);
const char *heap_value_unit(enum heap_value value);
// NULL is the bytes in use.
int heap_value_parse(const char *name, enum heap_value *value, struct error *error);
// What a row of a whole profile adds to that.
uint64_t heap_value_of(const struct profile_sample *row, enum heap_value value);

bool profile_is_whole_heap(const struct profile *profile);
// Replaces a whole profile with one of its values. Returns 0 or -ENOMEM.
int profile_choose_heap_value(struct profile **profile, enum heap_value value);
// The reverse, for a profile that has heap rows. NULL when out of memory.
struct profile *profile_whole_heap(const struct profile *profile);
