// A message of any schema, as its encoded bytes, for a caller that has no nanopb type for it.
#pragma once

#include "base/buffer.h"
#include <pb.h>

// nanopb hands every field of this message to its extension, which keeps the bytes as they are.
typedef struct {
  pb_extension_t *extensions;
} AnyMessage;

// Give a call `&message` and raw_message_type. It may not move, and the caller frees `bytes`.
struct raw_message {
  AnyMessage message;
  pb_extension_t extension;
  struct buffer bytes;
};

extern const pb_msgdesc_t AnyMessage_msg;
#define raw_message_type (&AnyMessage_msg)

void raw_message_init(struct raw_message *raw);
