#include "formats/json_scan.h"

#include <json.h>

static int peek(const struct cursor *json) {
  return cursor_left(json) ? *json->at : -1;
}

static void skip_spaces(struct cursor *json) {
  for (int next; (next = peek(json)) == ' ' || next == '\n' || next == '\r' || next == '\t';)
    json->at++;
}

static void take_sign(struct cursor *json, char sign) {
  skip_spaces(json);
  if (cursor_u8(json) != (uint8_t)sign)
    cursor_fail(json);
  skip_spaces(json);
}

static void end_value(struct cursor *values) {
  skip_spaces(values);
  if (!cursor_left(values))
    return;
  take_sign(values, ',');
  if (!cursor_left(values))
    cursor_fail(values);
}

// With its quotes.
static struct cursor take_string(struct cursor *json) {
  struct cursor string = *json;
  if (cursor_u8(json) != '"')
    cursor_fail(json);
  for (uint8_t byte; !json->failed && (byte = cursor_u8(json)) != '"';)
    if (byte == '\\')
      cursor_u8(json);
  string.end = json->at;
  return string;
}

// Up to the comma or the bracket after it. Only its strings and its nesting are checked.
static struct cursor take_value(struct cursor *json) {
  struct cursor value = *json;
  size_t depth = 0;
  for (int next; (next = peek(json)) >= 0 && (depth || !strchr(",]}", next));) {
    if (next == '"') {
      take_string(json);
      continue;
    }
    depth += next == '[' || next == '{';
    depth -= next == ']' || next == '}';
    json->at++;
  }
  value.end = json->at;
  if (depth || !cursor_left(&value))
    cursor_fail(json);
  return value;
}

static struct cursor inside(struct cursor json, char opening, char closing) {
  take_sign(&json, opening);
  while (cursor_left(&json) && strchr(" \n\r\t", json.end[-1]))
    json.end--;
  if (cursor_left(&json) && json.end[-1] == (uint8_t)closing)
    json.end--;
  else
    cursor_fail(&json);
  return json;
}

void json_scan_members(struct cursor *object, const char *const *keys, size_t count,
                       struct cursor *values) {
  for (size_t i = 0; i < count; i++)
    values[i] = cursor_make(NULL, 0);
  for (*object = inside(*object, '{', '}'); cursor_left(object); end_value(object)) {
    struct cursor key = take_string(object);
    take_sign(object, ':');
    struct cursor value = take_value(object);
    for (size_t i = 0; i < count && !object->failed; i++)
      if (cursor_left(&key) == strlen(keys[i]) + 2 &&
          memcmp(key.at + 1, keys[i], strlen(keys[i])) == 0)
        values[i] = value;
  }
}

struct cursor json_scan_items(struct cursor array) {
  return inside(array, '[', ']');
}

struct cursor json_scan_value(struct cursor *values) {
  struct cursor value = take_value(values);
  end_value(values);
  value.failed = values->failed;
  return value;
}

uint64_t json_scan_number(struct cursor *values) {
  const uint8_t *start = values->at;
  uint64_t number = 0;
  bool overflows = false;
  for (int next; (next = peek(values)) >= '0' && next <= '9'; values->at++)
    overflows |= __builtin_mul_overflow(number, 10U, &number) ||
                 __builtin_add_overflow(number, (unsigned)next - '0', &number);
  if (overflows || values->at == start)
    cursor_fail(values);
  end_value(values);
  return values->failed ? 0 : number;
}

static bool unescape(struct cursor string, struct buffer *out) {
  json_tokener *tokener = json_tokener_new_ex(1);
  json_object *text =
      tokener && cursor_left(&string) <= INT32_MAX
          ? json_tokener_parse_ex(tokener, (const char *)string.at, (int)cursor_left(&string))
          : NULL;
  bool is_sound = text;
  if (text)
    buffer_append_text(out, json_object_get_string(text));
  json_object_put(text);
  if (tokener)
    json_tokener_free(tokener);
  return is_sound;
}

const char *json_scan_text(struct cursor *values, struct buffer *scratch) {
  struct cursor string = take_string(values);
  end_value(values);
  buffer_clear(scratch);
  if (values->failed)
    return "";
  if (!memchr(string.at, '\\', cursor_left(&string)))
    buffer_append(scratch, string.at + 1, cursor_left(&string) - 2);
  else if (!unescape(string, scratch))
    cursor_fail(values);
  return buffer_text(scratch);
}

bool json_scan_word(struct cursor *values, const char *word) {
  if (cursor_left(values) < strlen(word) || memcmp(values->at, word, strlen(word)) != 0)
    return false;
  cursor_take(values, strlen(word));
  end_value(values);
  return true;
}
