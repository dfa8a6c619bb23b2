#include "bridges/llvm/wire.h"

#include "base/file.h"
#include <errno.h>

enum {
  HEADER_BYTES = 32,
  READ_BYTES = 64 * KIB,
};

ssize_t epc_message_parse(const struct buffer *input, struct epc_message *message) {
  struct cursor cursor = cursor_make(input->data, input->size);
  uint64_t size = cursor_u64(&cursor);
  message->opcode = cursor_u64(&cursor);
  message->sequence = cursor_u64(&cursor);
  message->tag = cursor_u64(&cursor);
  if (cursor.failed)
    return 0;
  if (size < HEADER_BYTES || size > LIMIT_EPC_MESSAGE_BYTES || message->opcode > EPC_CALL)
    return -EPROTO;
  message->body = cursor_slice(&cursor, size - HEADER_BYTES);
  return cursor.failed ? 0 : (ssize_t)size;
}

int epc_read_some(int fd, struct buffer *input) {
  uint8_t *room = buffer_reserve(input, READ_BYTES);
  if (!room)
    return -ENOMEM;
  ssize_t got = TEMP_FAILURE_RETRY(read(fd, room, READ_BYTES));
  if (got < 0)
    return -errno;
  input->size += (size_t)got;
  return got > 0;
}

int epc_message_write(int fd, enum epc_opcode opcode, uint64_t sequence, uint64_t tag,
                      const struct buffer *body) {
  AUTO_BUFFER struct buffer out = {0};
  uint64_t header[] = {HEADER_BYTES + body->size, opcode, sequence, tag};
  buffer_append(&out, header, sizeof header);
  buffer_append(&out, body->data, body->size);
  return out.failed || body->failed ? -ENOMEM : file_write_all(fd, out.data, out.size);
}
