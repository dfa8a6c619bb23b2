#include "lib/raw_message.h"

#include <pb_decode.h>
#include <pb_encode.h>

#define AnyMessage_FIELDLIST(X, a) X(a, CALLBACK, OPTIONAL, EXTENSION, extensions, 1)
#define AnyMessage_CALLBACK pb_default_field_callback
#define AnyMessage_DEFAULT NULL
PB_BIND(AnyMessage, AnyMessage, AUTO)

static bool bytes_encode(pb_ostream_t *stream, const pb_extension_t *extension) {
  const struct buffer *bytes = extension->dest;
  return pb_write(stream, bytes->data, bytes->size);
}

// Gets the first field, and takes the rest of the message with it.
static bool bytes_decode(pb_istream_t *stream, pb_extension_t *extension, uint32_t field,
                         pb_wire_type_t type) {
  struct buffer *bytes = extension->dest;
  buffer_append_varint(bytes, (uint64_t)field << 3 | type);
  size_t size = stream->bytes_left;
  uint8_t *room = buffer_reserve(bytes, size);
  bytes->size += room ? size : 0;
  return room && pb_read(stream, room, size);
}

void raw_message_init(struct raw_message *raw) {
  static const uint32_t no_fields[] = {0};
  static const pb_msgdesc_t nothing = {.field_info = no_fields};
  static const pb_extension_type_t as_they_are = {bytes_decode, bytes_encode, &nothing};
  raw->extension = (pb_extension_t){&as_they_are, &raw->bytes};
  raw->message.extensions = &raw->extension;
}
