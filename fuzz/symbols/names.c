// Names that come as text: perf maps, the kernel's symbols and mangled symbols. A file must mean
// the same when fed whole and when fed a byte at a time.
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "symbols/demangle.h"
#include "symbols/kernel_symbols.h"
#include "symbols/perf_map.h"
#include <assert.h>

static void run_perf_map(const uint8_t *data, size_t size) {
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
}

static void run_kernel_symbols(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  CLEANUP(kernel_symbols_free) struct kernel_symbols whole = {0}, pieces = {0};
  kernel_symbols_feed(&whole, (const uint8_t *)text, strlen(text));
  for (const char *at = text; *at; at++)
    kernel_symbols_feed(&pieces, (const uint8_t *)at, 1);
  kernel_symbols_finish(&whole);
  kernel_symbols_finish(&pieces);
  assert(whole.count == pieces.count);
  for (size_t i = 0; i < whole.count; i++) {
    uint64_t address = whole.symbols[i].start + i % 3 - 1;
    const char *a = kernel_symbols_lookup(&whole, address),
               *b = kernel_symbols_lookup(&pieces, address);
    assert(a && b ? a[0] && !strchr(a, '\n') && strcmp(a, b) == 0 : a == b);
    assert(!i || whole.symbols[i - 1].start <= whole.symbols[i].start);
  }
}

static void run_demangle(const uint8_t *data, size_t size) {
  AUTO_FREE char *symbol = strndup((const char *)data, size);
  AUTO_BUFFER struct buffer name = {0};
  demangle_symbol(&name, symbol, 0);
  assert(name.size <= (size_t)LIMIT_MANGLED_NAME_BYTES + 3);
  demangle_symbol(&name, symbol, DEMANGLE_ADA | DEMANGLE_FULL);
}

HARNESS_OF_PARTS({'p', run_perf_map}, {'k', run_kernel_symbols}, {'d', run_demangle})
