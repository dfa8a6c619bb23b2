// The framing inside structured streams: a type, a length and a payload. A record may be split
// across data frames, and readers skip the types that they do not know.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include <pb.h>

void record_append(struct buffer *out, unsigned type, const void *payload, size_t size);
void record_append_message(struct buffer *out, unsigned type, const pb_msgdesc_t *message_type,
                           const void *message);

// Returns 0 to go on, or a negative errno.
typedef int record_handler(void *context, uint64_t type, struct cursor payload);

// Adds `bytes` to `pending`, then hands over and consumes each whole record. Returns 0, -EPROTO,
// -ENOMEM or the handler's failure.
int record_feed(struct buffer *pending, const void *bytes, size_t size, record_handler *handler,
                void *context);

bool record_decode(struct cursor payload, const pb_msgdesc_t *type, void *message);
