// EH frames from a client.
#include "backends/jit/executor/eh_frame.h"
#include "bridges/llvm/padding.h"
#include "fuzz/jit/parts.h"
#include <assert.h>

void run_eh_frame(const uint8_t *data, size_t size) {
  const uint64_t address = 0x10000;
  struct eh_frame section = {0};
  struct error error;
  eh_frame_read(cursor_make(data, size), address, &section, &error);
  for (size_t i = 0; i < section.count; i++)
    assert(section.functions[i].entry - address < size);
  free(section.functions);
  AUTO_FREE uint8_t *copy = malloc(size + !size);
  if (copy)
    padding_absorb(memcpy(copy, data, size), size);
}
