// The names of one language's functions. All its processes share them, so that a server's workers
// take the room of one, and their stacks are the same stacks.
#pragma once

#include "base/table.h"
#include "runtimes/runtime.h"

enum {
  RUNTIME_NAME_BYTES = LIMIT_RUNTIME_NAME_BYTES + 1,
  RUNTIME_ITEM_OVERHEAD_BYTES = 40, // of the allocator and a table
};

#define RUNTIME_NO_FUNCTION UINT32_MAX

struct runtime_names {
  const struct runtime *runtime;
  struct module *module; // of kind MODULE_RUNTIME; a function is a number in it
  struct table by_key;   // that number plus one
  size_t bytes;
  uint32_t references;
};

// NULL when out of memory.
struct runtime_names *runtime_names_ref(enum runtime_kind kind, const struct runtime *runtime);
void runtime_names_unref(struct runtime_names *names);
// Past the limit, empties the largest and returns it: its numbers no longer hold. Otherwise NULL.
const struct runtime_names *runtime_names_trim(void);

// Returns a function's number, or RUNTIME_NO_FUNCTION when out of memory.
uint32_t runtime_names_add(struct runtime_names *names, const char *name, const char *file,
                           uint32_t first_line);
void runtime_names_remember(struct runtime_names *names, uint64_t key, uint32_t function);
// The function that was remembered under `key`, or RUNTIME_NO_FUNCTION.
uint32_t runtime_names_recall(const struct runtime_names *names, uint64_t key);
