// The names that a JIT compiler writes to /tmp/perf-PID.map: "START SIZE NAME" on each line.
// Code is moved and replaced as the program runs, so where entries overlap, the one that wins is
// the newest that had been written at the time.
#pragma once

#include "base/macros.h"

// Limit: a line of a perf map. Past it: its name is cut.
#define LIMIT_PERF_MAP_LINE_BYTES (4 * KIB)
// Limit: memory for one perf map. Past it: later entries are dropped.
#define LIMIT_PERF_MAP_BYTES (512 * MIB)

struct perf_map;

struct perf_map *perf_map_new(void);
void perf_map_free(struct perf_map *map);

// Takes the next bytes of the file, cut anywhere. Returns 0 or a negative errno.
int perf_map_feed(struct perf_map *map, const void *bytes, size_t size);

// What is fed next is the start of the file, which may have been rewritten.
void perf_map_rewind(struct perf_map *map);

// The name at `address` when the file had `size` bytes, valid until the next call; or NULL.
const char *perf_map_lookup_at(struct perf_map *map, uint64_t address, uint64_t size);

static inline const char *perf_map_lookup(struct perf_map *map, uint64_t address) {
  return perf_map_lookup_at(map, address, UINT64_MAX);
}
