#include "backends/perftool/pipe_format.h"

#include "base/cursor.h"

enum {
  FILE_HEADER_BYTES = 16,
  RECORD_HEADER_BYTES = 8,
  // These are followed by a payload that their own size leaves out.
  RECORD_TRACING_DATA = 66,
  RECORD_AUXTRACE = 71,
};

size_t pipe_format_whole_size(const uint8_t *data, size_t size, size_t whole) {
  struct cursor rest = cursor_make(data, size);
  cursor_take(&rest, MAX(whole, FILE_HEADER_BYTES));
  while (!rest.failed) {
    whole = size - cursor_left(&rest);
    uint32_t type = cursor_u32(&rest);
    cursor_u16(&rest);
    uint16_t record_size = cursor_u16(&rest);
    if (record_size < RECORD_HEADER_BYTES)
      break;
    struct cursor body = cursor_slice(&rest, record_size - (unsigned)RECORD_HEADER_BYTES);
    if (type == RECORD_TRACING_DATA)
      cursor_take(&rest, cursor_u32(&body));
    else if (type == RECORD_AUXTRACE)
      cursor_take(&rest, cursor_u64(&body));
  }
  return whole;
}
