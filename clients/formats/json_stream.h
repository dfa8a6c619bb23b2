// json_text.h with the commas and keys seen to. No '<' is written, so the text can stand in a
// script element. A failure marks the buffer.
#pragma once

#include "base/buffer.h"

struct json_stream {
  struct buffer *out;
  bool needs_comma;
};

// `key` needs no escaping, and is NULL in an array. `bracket` is one of {[ or of }].
void json_stream_open(struct json_stream *json, const char *key, char bracket);
void json_stream_close(struct json_stream *json, char bracket);
void json_stream_text(struct json_stream *json, const char *key, const char *text);
void json_stream_number(struct json_stream *json, const char *key, uint64_t number);
// In an array. UINT32_MAX is -1.
void json_stream_index(struct json_stream *json, uint32_t index);
// A value that is JSON already. The caller may append more of it to the buffer.
void json_stream_raw(struct json_stream *json, const char *key, const char *value);
