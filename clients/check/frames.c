#include "check/frames.h"

#include "proto/session.pb.h"

enum {
  PADDING_FIELD = 2000,
};

struct frame request_make(uint32_t service, uint32_t method) {
  return (struct frame){
      .kind = FRAME_REQUEST, .service = (uint16_t)service, .method = (uint16_t)method};
}

struct frame request_hello(void) {
  return request_make(SESSION_SERVICE_ID, sonde_SessionMethod_SESSION_HELLO);
}

struct frame request_ping(void) {
  return request_make(SESSION_SERVICE_ID, sonde_SessionMethod_SESSION_PING);
}

struct frame frame_of_call(struct frame request, uint32_t id, enum frame_kind kind) {
  return (struct frame){
      .kind = (uint8_t)kind, .service = request.service, .method = request.method, .id = id};
}

struct frame frame_with_body(struct frame frame, const void *body, size_t size) {
  frame.body = body;
  frame.size = (uint32_t)size;
  return frame;
}

void message_pad(struct buffer *message, size_t size) {
  buffer_append_varint(message, PADDING_FIELD << 3 | PB_WT_STRING);
  size_t left = size - message->size;
  buffer_append_varint(message, left - (left < 16 * KIB ? 2 : 3));
  while (message->size < size && !message->failed)
    buffer_append_byte(message, 0);
}
