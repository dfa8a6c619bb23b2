#include "proto/frame.h"

#include "base/cursor.h"
#include "base/text.h"
#include "proto/session.pb.h"
#include <errno.h>
#include <pb_decode.h>
#include <pb_encode.h>

// The first row for a status gives the errno that it turns back into.
static const struct {
  int error;
  sonde_Status status;
} statuses[] = {
    {EIO, sonde_Status_FAILED},
    {EINVAL, sonde_Status_INVALID},
    {ERANGE, sonde_Status_INVALID},
    {ENOSYS, sonde_Status_UNIMPLEMENTED},
    {EKEYREJECTED, sonde_Status_UNAUTHENTICATED},
    {EACCES, sonde_Status_DENIED},
    {EPERM, sonde_Status_DENIED},
    {ENOENT, sonde_Status_NOT_FOUND},
    {ESRCH, sonde_Status_NOT_FOUND},
    {EEXIST, sonde_Status_EXISTS},
    {EBUSY, sonde_Status_BUSY},
    {ENOSPC, sonde_Status_EXHAUSTED},
    {ENOMEM, sonde_Status_EXHAUSTED},
    {EMFILE, sonde_Status_EXHAUSTED},
    {ENFILE, sonde_Status_EXHAUSTED},
    {E2BIG, sonde_Status_EXHAUSTED},
    {EOPNOTSUPP, sonde_Status_UNAVAILABLE},
    {ENODEV, sonde_Status_UNAVAILABLE},
    {ECANCELED, sonde_Status_CANCELLED},
    {ETIMEDOUT, sonde_Status_DEADLINE},
    {EPROTO, sonde_Status_PROTOCOL},
    {ESHUTDOWN, sonde_Status_SHUTDOWN},
    {ESTALE, sonde_Status_STALE},
};

int frame_parse(const uint8_t *bytes, size_t size, size_t body_limit, struct frame *frame) {
  struct cursor cursor = cursor_make(bytes, size);
  frame->size = cursor_u32(&cursor);
  frame->kind = cursor_u8(&cursor);
  frame->flags = cursor_u8(&cursor);
  frame->status = cursor_u16(&cursor);
  frame->service = cursor_u16(&cursor);
  frame->method = cursor_u16(&cursor);
  frame->id = cursor_u32(&cursor);
  if (cursor.failed)
    return 0;
  if (frame->kind < FRAME_REQUEST || frame->kind > FRAME_END)
    return -EPROTO;
  if (frame->size > body_limit)
    return -EMSGSIZE;
  frame->body = cursor_take(&cursor, frame->size);
  return !cursor.failed;
}

bool frame_decode(const struct frame *frame, const pb_msgdesc_t *type, void *message,
                  const char **reason) {
  pb_istream_t stream = pb_istream_from_buffer(frame->body, frame->size);
  bool decoded = pb_decode(&stream, type, message);
  if (!decoded && reason)
    *reason = PB_GET_ERROR(&stream);
  return decoded;
}

bool message_decode(const uint8_t *bytes, size_t size, const pb_msgdesc_t *type, void *message) {
  return size <= UINT32_MAX &&
         frame_decode(&(struct frame){.body = bytes, .size = (uint32_t)size}, type, message, NULL);
}

int frame_failure(const struct frame *frame, char *sentence, size_t sentence_size) {
  sonde_Failure failure;
  bool explained = frame_decode(frame, sonde_Failure_fields, &failure, NULL) && failure.message[0];
  text_copy(sentence, sentence_size, explained ? failure.message : "the peer gave no reason");
  text_make_printable(sentence);
  for (size_t i = 0; i < ARRAY_SIZE(statuses); i++)
    if (statuses[i].status == frame->status)
      return -statuses[i].error;
  return -EIO;
}

static void header_put(uint8_t *out, const struct frame *frame) {
  memcpy(out, &frame->size, 4);
  out[4] = frame->kind;
  out[5] = frame->flags;
  memcpy(out + 6, &frame->status, 2);
  memcpy(out + 8, &frame->service, 2);
  memcpy(out + 10, &frame->method, 2);
  memcpy(out + 12, &frame->id, 4);
}

void frame_append(struct buffer *out, struct frame frame) {
  uint8_t *room = buffer_reserve(out, FRAME_HEADER_BYTES + (size_t)frame.size);
  if (!room)
    return;
  header_put(room, &frame);
  out->size += FRAME_HEADER_BYTES;
  buffer_append(out, frame.body, frame.size);
}

static bool append_encoded(pb_ostream_t *stream, const pb_byte_t *bytes, size_t size) {
  buffer_append(stream->state, bytes, size);
  return true;
}

bool message_append(struct buffer *out, const pb_msgdesc_t *type, const void *message) {
  size_t start = out->size;
  pb_ostream_t stream = {
      .callback = append_encoded, .state = out, .max_size = LIMIT_FRAME_BODY_BYTES};
  if (pb_encode(&stream, type, message))
    return true;
  out->size = start;
  return false;
}

bool frame_append_message(struct buffer *out, struct frame frame, const pb_msgdesc_t *type,
                          const void *message) {
  size_t start = out->size;
  frame.size = 0;
  frame_append(out, frame);
  bool encoded = !type || message_append(out, type, message);
  if (!encoded || out->failed) {
    out->size = start;
    return encoded;
  }
  frame.size = (uint32_t)(out->size - start - FRAME_HEADER_BYTES);
  header_put(out->data + start, &frame);
  return true;
}

void frame_append_failure(struct buffer *out, struct frame frame, int error, const char *sentence) {
  frame.flags = 0;
  frame.status = sonde_Status_FAILED;
  for (size_t i = 0; i < ARRAY_SIZE(statuses); i++)
    if (statuses[i].error == -error)
      frame.status = (uint16_t)statuses[i].status;
  sonde_Failure failure;
  TEXT_COPY(failure.message, sentence);
  text_make_printable(failure.message);
  frame_append_message(out, frame, sonde_Failure_fields, &failure);
}

void frame_append_credit(struct buffer *out, struct frame frame, uint32_t bytes) {
  frame.kind = FRAME_CREDIT;
  frame.body = (const uint8_t *)&bytes;
  frame.size = sizeof bytes;
  frame_append(out, frame);
}
