#include "bench/stats.h"

#include <errno.h>

int bench_stats_read(const char *path, json_object **stats, struct error *error) {
  *stats = json_object_from_file(path);
  return *stats ? 0 : ERROR(error, -EBADMSG, "cannot read the statistics in %s", path);
}

uint64_t bench_stats_number(const json_object *stats, const char *key) {
  return json_object_get_uint64(json_object_object_get(stats, key));
}

void bench_stats_free(json_object **stats) {
  json_object_put(*stats);
}
