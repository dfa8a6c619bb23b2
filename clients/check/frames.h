// The frames that need no knowledge of the agent.
#pragma once

#include "base/buffer.h"
#include "proto/frame.h"

struct frame request_make(uint32_t service, uint32_t method);
struct frame request_hello(void);
struct frame request_ping(void);

// Another frame of the same call.
struct frame frame_of_call(struct frame request, uint32_t id, enum frame_kind kind);
struct frame frame_with_body(struct frame frame, const void *body, size_t size);
// Fills a message up to `size` bytes with a field that no schema has. It must grow by 200 or more.
void message_pad(struct buffer *message, size_t size);
