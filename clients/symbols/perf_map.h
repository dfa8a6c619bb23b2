// The names that a JIT compiler writes to /tmp/perf-PID.map: "START SIZE NAME" on each line.
// Code is moved and replaced as the program runs, so where entries overlap the newest wins.
#pragma once

#include "base/macros.h"

// Limit: a line of a perf map. Past it: its name is cut.
#define LIMIT_PERF_MAP_LINE_BYTES (4 * KIB)
// Limit: memory for one perf map. Past it: entries are dropped.
#define LIMIT_PERF_MAP_BYTES (512 * MIB)

struct perf_map;

struct perf_map *perf_map_new(void);
void perf_map_free(struct perf_map *map);

// Takes the next bytes of the file, cut anywhere. Returns 0 or a negative errno.
int perf_map_feed(struct perf_map *map, const void *bytes, size_t size);

// The name at `address`, valid until the next call on the map; or NULL.
const char *perf_map_lookup(struct perf_map *map, uint64_t address);
