// The input is a symbol.
#include "base/bounds.h"
#include "fuzz/harness.h"
#include "symbols/demangle.h"
#include <assert.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  AUTO_FREE char *symbol = strndup((const char *)data, size);
  AUTO_BUFFER struct buffer name = {0};
  demangle_symbol(&name, symbol, false);
  assert(name.size <= (size_t)LIMIT_MANGLED_NAME_BYTES);
  return 0;
}
