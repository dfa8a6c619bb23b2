#include "trace/json_fields.h"

static void put_element(struct buffer *out, const struct event_field *field, struct cursor *bytes) {
  uint64_t number = field_next_number(field, bytes);
  if (field->is_signed && (int64_t)number < 0) {
    json_put(out, "-");
    number = -number;
  }
  json_put_number(out, number);
}

static void put_value(struct buffer *out, const struct event_field *field, struct cursor bytes) {
  if (bytes.failed) {
    json_put(out, "null");
  } else if (field->kind == FIELD_NUMBER) {
    put_element(out, field, &bytes);
  } else if (field->kind == FIELD_TEXT) {
    const char *text = (const char *)bytes.at;
    json_put_text(out, text, strnlen(text, cursor_left(&bytes)));
  } else {
    json_put(out, "[");
    for (bool is_first = true; cursor_left(&bytes) >= field->element_size; is_first = false) {
      if (!is_first)
        json_put(out, ",");
      put_element(out, field, &bytes);
    }
    json_put(out, "]");
  }
}

void json_put_fields(struct buffer *out, const struct event_type *type, const uint8_t *data,
                     size_t size) {
  json_put(out, "{");
  for (size_t i = 0; i < type->field_count; i++) {
    const struct event_field *field = &type->fields[i];
    if (i)
      json_put(out, ",");
    json_put(out, field->json_key);
    put_value(out, field, field_bytes(field, data, size));
  }
  json_put(out, "}");
}

void json_put_stack(struct buffer *out, const struct event_stack *stack) {
  for (size_t i = stack->count; i-- > 0;) {
    json_put(out, i + 1 == stack->count ? "[" : ",");
    json_put_text(out, stack->names[i], strlen(stack->names[i]));
  }
  json_put(out, stack->count ? "]" : "null");
}
