// The statistics that a command of sonde gives with --stats.
#pragma once

#include "base/error.h"
#include <json.h>

int bench_stats_read(const char *path, json_object **stats, struct error *error);
// 0 for one that is not there.
uint64_t bench_stats_number(const json_object *stats, const char *key);
void bench_stats_free(json_object **stats);

#define AUTO_BENCH_STATS CLEANUP(bench_stats_free)
