// The fields of a trace event, as JSON.
#pragma once

#include "formats/json_text.h"
#include "trace/decoder.h"

// An object with each of the event's own fields; null for one that is cut off.
void json_put_fields(struct buffer *out, const struct event_type *type, const uint8_t *data,
                     size_t size);
// A list of names from the root, or null for an unknown stack.
void json_put_stack(struct buffer *out, const struct event_stack *stack);
