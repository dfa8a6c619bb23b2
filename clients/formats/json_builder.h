// Building a json-c document with one check for failed allocations, at the end.
#pragma once

#include "base/macros.h"
#include <json.h>

struct json_builder {
  json_object *root;
  bool failed;
};

static inline void json_builder_free(struct json_builder *builder) {
  json_object_put(builder->root);
}

#define AUTO_JSON_BUILDER CLEANUP(json_builder_free)

// Hands `value` to `parent`: under `key`, or at the end of an array if `key` is NULL.
// Returns the value, or NULL after a failure.
static inline json_object *json_add(struct json_builder *builder, json_object *parent,
                                    const char *key, json_object *value) {
  if (parent && value &&
      (key ? json_object_object_add(parent, key, value) : json_object_array_add(parent, value)) ==
          0)
    return value;
  json_object_put(value);
  builder->failed = true;
  return NULL;
}

static inline void json_add_text(struct json_builder *builder, json_object *parent, const char *key,
                                 const char *text) {
  json_add(builder, parent, key, json_object_new_string(text));
}

static inline void json_add_number(struct json_builder *builder, json_object *parent,
                                   const char *key, uint64_t number) {
  json_add(builder, parent, key, json_object_new_uint64(number));
}

// The document as text that lives as long as the builder, or NULL after a failure.
static inline const char *json_builder_text(struct json_builder *builder, int flags) {
  if (builder->failed || !builder->root)
    return NULL;
  return json_object_to_json_string_ext(builder->root, flags | JSON_C_TO_STRING_NOSLASHESCAPE);
}
