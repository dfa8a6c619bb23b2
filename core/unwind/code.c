#include "unwind/code.h"

struct cursor code_at(struct code *code, uint64_t address) {
  uint64_t offset = address - code->window_start;
  if (offset >= code->window_size || code->window_size - offset < CODE_PEEK_BYTES) {
    struct elf_part part = {0};
    elf_file_part_at(code->file, address, &part);
    struct cursor bytes =
        block_cache_read_some(code->blocks, &part.bytes, 0, code->window, sizeof code->window);
    code->window_start = address;
    code->window_size = cursor_left(&bytes);
    offset = 0;
  }
  return cursor_make(code->window + offset, code->window_size - offset);
}

bool code_matches(struct code *code, uint64_t address, const void *bytes, size_t size) {
  struct cursor cursor = code_at(code, address);
  const uint8_t *found = cursor_take(&cursor, size);
  return found && memcmp(found, bytes, size) == 0;
}
