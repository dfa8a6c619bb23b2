// The unit of the wire protocol: a fixed header and a body. docs/protocol.md is the reference.
#pragma once

#include "base/buffer.h"
#include <pb.h>

// Limit: a frame's body, or a record. Past it: the session is closed.
#define LIMIT_FRAME_BODY_BYTES (64 * KIB)
// Limit: a body before hello. Past it: the session is closed.
#define LIMIT_HELLO_BODY_BYTES 512U
// Limit: from connecting to hello. Past it: the session is closed.
#define LIMIT_HELLO_MS 10000U
// Limit: a session's unfinished calls, each way. Past it: the call is refused.
#define LIMIT_SESSION_CALLS 64U
// Limit: descriptors passed ahead of their requests. Past it: the session is closed.
#define LIMIT_PASSED_FDS 8U

enum {
  PROTOCOL_VERSION = 1,
  FRAME_HEADER_BYTES = 16,
  // What each side may send on a new stream before it needs credit.
  STREAM_WINDOW_BYTES = 256 * 1024,
  // The one service with a fixed number. Hello gives the others.
  SESSION_SERVICE_ID = 0,
};

enum frame_kind {
  FRAME_REQUEST = 1,
  FRAME_REPLY,
  FRAME_EVENT,
  FRAME_DATA,
  FRAME_CREDIT,
  FRAME_CANCEL,
  FRAME_END,
};

enum frame_flag {
  // On a request: the call owns the next descriptor that was passed over the Unix socket.
  FRAME_FLAG_FD = 1 << 0,
  // On a reply: a stream follows.
  FRAME_FLAG_STREAM = 1 << 1,
};

struct frame {
  uint32_t size; // of the body
  uint8_t kind, flags;
  uint16_t status, service, method;
  uint32_t id; // odd for a call made by the client, even for one made by the agent
  const uint8_t *body;
};

// Returns 1 with a frame whose body points into `bytes`, 0 if more bytes are needed, -EMSGSIZE
// for a body over `body_limit`, or -EPROTO for an unknown kind.
int frame_parse(const uint8_t *bytes, size_t size, size_t body_limit, struct frame *frame);

// Decodes the body. On failure, sets `*reason` if it is not NULL.
bool frame_decode(const struct frame *frame, const pb_msgdesc_t *type, void *message,
                  const char **reason);

// A failed reply or end as a negative errno, with its sentence in printable form.
int frame_failure(const struct frame *frame, char *sentence, size_t sentence_size);

// Running out of memory in any of these sets `out->failed`.
void frame_append(struct buffer *out, struct frame frame);
// With no `type` the body is empty. Returns false, appending nothing, if it cannot be encoded.
bool frame_append_message(struct buffer *out, struct frame frame, const pb_msgdesc_t *type,
                          const void *message);
void frame_append_failure(struct buffer *out, struct frame frame, int error, const char *sentence);
void frame_append_credit(struct buffer *out, struct frame frame, uint32_t bytes);

// A message with no header, for the records inside a stream. False if it cannot be encoded.
bool message_append(struct buffer *out, const pb_msgdesc_t *type, const void *message);
bool message_decode(const uint8_t *bytes, size_t size, const pb_msgdesc_t *type, void *message);
