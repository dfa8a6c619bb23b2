// The framing and the encodings of GDB's remote protocol.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"

// Limit: one packet from GDB. Past it: the bridge exits.
#define LIMIT_GDB_PACKET_BYTES (32 * KIB)

enum packet_kind {
  PACKET_INCOMPLETE,
  PACKET_WHOLE,
  PACKET_CORRUPT,   // a wrong checksum
  PACKET_TOO_LONG,  // the input cannot be followed any further
  PACKET_INTERRUPT, // Ctrl-C
  PACKET_RESEND,    // gdb got a corrupt one
};

// Consumes the next thing in `input`. The body of a whole packet goes to `body`, still escaped.
enum packet_kind packet_take(struct buffer *input, struct buffer *body);
// Frames and escapes a body.
void packet_append(struct buffer *out, const struct buffer *body);
// The same with runs encoded, as only a reply may have them. On a pipe, gdb makes system calls for
// each byte.
void packet_append_reply(struct buffer *out, const struct buffer *body);

// Reading a body. A mismatch fails the cursor, except in packet_accept.
bool packet_accept(struct cursor *body, const char *text);
void packet_expect(struct cursor *body, const char *text);
uint64_t packet_number(struct cursor *body);
// Takes pairs of hex digits while there are any.
void packet_hex(struct cursor *body, struct buffer *out);
// Takes the rest.
void packet_binary(struct cursor *body, struct buffer *out);
// Returns 0 for any thread or all.
uint32_t packet_thread(struct cursor *body);

void packet_put_hex(struct buffer *out, const void *bytes, size_t size);
