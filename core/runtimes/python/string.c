// A string of the target's, read in a helper.
#include "runtimes/python/python.h"

bool python_read_string(const uint16_t *at, uint64_t string, char out[RUNTIME_NAME_BYTES]) {
  struct runtime_progress progress;
  struct runtime_text text = {0};
  size_t width = python_string(at, &progress, string, &text);
  uint8_t characters[4 * RUNTIME_NAME_BYTES];
  size_t size = width ? MIN(text.size, sizeof characters) : 0;
  if (!width || runtime_read(characters, (uint32_t)size, text.address) != 0)
    return false;
  runtime_text_from_wide(out, RUNTIME_NAME_BYTES, characters, size / width, width);
  return true;
}
