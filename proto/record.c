#include "proto/record.h"

#include "proto/frame.h"
#include <errno.h>

void record_append(struct buffer *out, unsigned type, const void *payload, size_t size) {
  uint8_t *room = buffer_reserve(out, 2 * VARINT_MAX_BYTES + size);
  if (!room)
    return;
  uint8_t *at = varint_put(varint_put(room, type), size);
  if (size)
    memcpy(at, payload, size);
  out->size += (size_t)(at - room) + size;
}

void record_append_message(struct buffer *out, unsigned type, const pb_msgdesc_t *message_type,
                           const void *message) {
  AUTO_BUFFER struct buffer payload = {0};
  if (!message_append(&payload, message_type, message) || payload.failed)
    out->failed = true;
  record_append(out, type, payload.data, payload.size);
}

int record_feed(struct buffer *pending, const void *bytes, size_t size, record_handler *handler,
                void *context) {
  buffer_append(pending, bytes, size);
  if (pending->failed)
    return -ENOMEM;
  while (pending->size) {
    struct cursor cursor = cursor_make(pending->data, pending->size);
    uint64_t type = cursor_varint(&cursor);
    uint64_t length = cursor_varint(&cursor);
    if (length > LIMIT_FRAME_BODY_BYTES || (cursor.failed && pending->size > 2 * VARINT_MAX_BYTES))
      return -EPROTO;
    struct cursor payload = cursor_slice(&cursor, length);
    if (cursor.failed)
      break;
    int result = handler(context, type, payload);
    if (result < 0)
      return result;
    buffer_consume(pending, pending->size - cursor_left(&cursor));
  }
  return 0;
}

bool record_decode(struct cursor payload, const pb_msgdesc_t *type, void *message) {
  return message_decode(payload.at, cursor_left(&payload), type, message);
}
