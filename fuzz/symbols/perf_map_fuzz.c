// The input is a perf map. It must mean the same when fed whole and when fed a byte at a time.
#include "fuzz/harness.h"
#include "symbols/perf_map.h"
#include <assert.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct perf_map *whole = perf_map_new(), *pieces = perf_map_new();
  perf_map_feed(whole, data, size);
  perf_map_feed(whole, "\n", 1);
  for (size_t i = 0; i < size; i++)
    perf_map_feed(pieces, data + i, 1);
  for (uint64_t address = UINT64_MAX - 16; address != 256; address++) {
    const char *a = perf_map_lookup(whole, address), *b = perf_map_lookup(pieces, address);
    assert(a && b ? a[0] && strcmp(a, b) == 0 : a == b);
  }
  perf_map_free(whole);
  perf_map_free(pieces);
  return 0;
}
