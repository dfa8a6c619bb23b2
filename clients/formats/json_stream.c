#include "formats/json_stream.h"

#include "formats/json_text.h"

static void begin_value(struct json_stream *json, const char *key) {
  if (json->needs_comma)
    buffer_append_byte(json->out, ',');
  if (key)
    buffer_printf(json->out, "\"%s\":", key);
  json->needs_comma = true;
}

void json_stream_open(struct json_stream *json, const char *key, char bracket) {
  begin_value(json, key);
  buffer_append_byte(json->out, (uint8_t)bracket);
  json->needs_comma = false;
}

void json_stream_close(struct json_stream *json, char bracket) {
  buffer_append_byte(json->out, (uint8_t)bracket);
  json->needs_comma = true;
}

void json_stream_raw(struct json_stream *json, const char *key, const char *value) {
  begin_value(json, key);
  buffer_append_text(json->out, value);
}

void json_stream_text(struct json_stream *json, const char *key, const char *text) {
  begin_value(json, key);
  if (!strchr(text, '<')) {
    json_put_text(json->out, text, strlen(text));
    return;
  }
  AUTO_BUFFER struct buffer quoted = {0};
  json_put_text(&quoted, text, strlen(text));
  const char *rest = buffer_text(&quoted);
  for (const char *stop; (stop = strchr(rest, '<')); rest = stop + 1) {
    json_put_raw(json->out, rest, (size_t)(stop - rest));
    json_put(json->out, "\\u003c");
  }
  json_put(json->out, rest);
  json->out->failed |= quoted.failed;
}

void json_stream_number(struct json_stream *json, const char *key, uint64_t number) {
  begin_value(json, key);
  json_put_number(json->out, number);
}

void json_stream_index(struct json_stream *json, uint32_t index) {
  if (index == UINT32_MAX)
    json_stream_raw(json, NULL, "-1");
  else
    json_stream_number(json, NULL, index);
}
