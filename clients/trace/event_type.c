#include "trace/event_type.h"

#include "base/text.h"
#include "formats/json_text.h"
#include "proto/trace.pb.h"
#include <errno.h>

static bool is_number_size(uint32_t size) {
  return size == 1 || size == 2 || size == 4 || size == 8;
}

static struct event_field field_describe(const struct tep_format_field *parsed) {
  struct event_field field = {.name = parsed->name,
                              .is_signed = parsed->flags & TEP_FIELD_IS_SIGNED,
                              .offset = (uint32_t)parsed->offset,
                              .size = (uint32_t)parsed->size};
  field.place = parsed->flags & TEP_FIELD_IS_RELATIVE  ? FIELD_RELATIVE
                : parsed->flags & TEP_FIELD_IS_DYNAMIC ? FIELD_LOCATED
                : field.size                           ? FIELD_FIXED
                                                       : FIELD_TO_END;
  if (field.place == FIELD_FIXED && !(parsed->flags & TEP_FIELD_IS_ARRAY) &&
      is_number_size(field.size)) {
    field.element_size = field.size;
    return field;
  }
  // libtraceevent also takes arrays of u8, such as addresses, for strings.
  bool is_text = (parsed->flags & TEP_FIELD_IS_STRING) && strstr(parsed->type, "char") &&
                 !strstr(parsed->type, "unsigned") && !strchr(parsed->type, '*');
  field.kind = is_text ? FIELD_TEXT : FIELD_ARRAY;
  field.element_size = is_number_size(parsed->elementsize) ? parsed->elementsize : 1;
  return field;
}

static char *quote(const char *text, const char *suffix) {
  AUTO_BUFFER struct buffer out = {0};
  json_put_text(&out, text, strlen(text));
  buffer_append_text(&out, suffix);
  const char *quoted = buffer_text(&out);
  return out.failed ? NULL : strdup(quoted);
}

static int fields_describe(struct event_type *type) {
  const struct tep_format_field *tid = tep_find_common_field(type->parsed, "common_pid");
  if (!tid)
    return -EPROTO;
  type->tid = field_describe(tid);
  type->fields = calloc((size_t)type->parsed->format.nr_fields + 1, sizeof *type->fields);
  if (!type->fields)
    return -ENOMEM;
  for (const struct tep_format_field *parsed = type->parsed->format.fields;
       parsed && type->field_count < (size_t)type->parsed->format.nr_fields;
       parsed = parsed->next) {
    struct event_field *field = &type->fields[type->field_count++];
    *field = field_describe(parsed);
    field->json_key = quote(field->name, ":");
    if (!field->json_key)
      return -ENOMEM;
  }
  return 0;
}

static const struct event_field *field_find(const struct event_type *type, const char *name) {
  for (size_t i = 0; i < type->field_count; i++)
    if (strcmp(type->fields[i].name, name) == 0)
      return &type->fields[i];
  return NULL;
}

static void role_find(struct event_type *type) {
  static const struct {
    const char *name;
    enum event_role role;
  } roles[] = {
      {"sched:sched_switch", ROLE_SWITCH},  {"sched:sched_waking", ROLE_WAKE},
      {"sched:sched_wakeup", ROLE_WAKE},    {"sched:sched_wakeup_new", ROLE_WAKE},
      {"task:task_newtask", ROLE_NEW_TASK}, {"task:task_rename", ROLE_RENAME},
  };
  for (size_t i = 0; i < ARRAY_SIZE(roles); i++)
    if (strcmp(type->name, roles[i].name) == 0)
      type->role = roles[i].role;
  type->pid = field_find(type, "pid");
  type->comm = field_find(type, type->role == ROLE_RENAME ? "newcomm" : "comm");
  type->old_comm = field_find(type, "oldcomm");
  type->clone_flags = field_find(type, "clone_flags");
  type->prev_pid = field_find(type, "prev_pid");
  type->prev_comm = field_find(type, "prev_comm");
  type->prev_state = field_find(type, "prev_state");
  type->next_pid = field_find(type, "next_pid");
  type->next_comm = field_find(type, "next_comm");
}

static int type_fill(struct event_type *type, struct tep_handle *tep, struct cursor record) {
  uint8_t flags = cursor_u8(&record);
  const char *system = cursor_string(&record);
  type->is_requested = flags & sonde_TraceFormatFlag_TRACE_FORMAT_REQUESTED;
  type->is_filtered = flags & sonde_TraceFormatFlag_TRACE_FORMAT_FILTERED;
  buffer_append(&type->format, record.at, cursor_left(&record));
  // A recipe for printing that the library cannot follow still leaves an event with its fields.
  if (!record.failed)
    tep_parse_format(tep, &type->parsed, buffer_text(&type->format), type->format.size, system);
  if (!type->parsed)
    return -EPROTO;
  if (asprintf(&type->name, "%s:%s", system, type->parsed->name) < 0) {
    type->name = NULL;
    return -ENOMEM;
  }
  text_make_printable(type->name);
  type->json_name = quote(type->name, "");
  int result = type->json_name ? fields_describe(type) : -ENOMEM;
  if (result == 0)
    role_find(type);
  return result;
}

int event_type_parse(struct tep_handle *tep, struct cursor record, struct event_type **type) {
  struct event_type *made = calloc(1, sizeof *made);
  int result = made ? type_fill(made, tep, record) : -ENOMEM;
  if (result < 0)
    event_type_free(made);
  else
    *type = made;
  return result;
}

void event_type_free(struct event_type *type) {
  if (!type)
    return;
  for (size_t i = 0; i < type->field_count; i++)
    free(type->fields[i].json_key);
  free(type->fields);
  free(type->name);
  free(type->json_name);
  buffer_free(&type->format);
  free(type);
}

struct cursor field_bytes(const struct event_field *field, const uint8_t *data, size_t size) {
  struct cursor event = cursor_make(data, size);
  cursor_take(&event, field ? field->offset : UINT64_MAX);
  if (!field || event.failed || field->place == FIELD_TO_END)
    return event;
  if (field->place == FIELD_FIXED)
    return cursor_slice(&event, field->size);
  uint16_t offset = cursor_u16(&event), length = cursor_u16(&event);
  if (field->place == FIELD_LOCATED && !event.failed)
    event = cursor_make(data, size);
  cursor_take(&event, offset);
  return cursor_slice(&event, length);
}

uint64_t field_next_number(const struct event_field *field, struct cursor *bytes) {
  // Each size on its own, so that each copy is one instruction.
  switch (field->element_size) {
  case 8:
    return cursor_u64(bytes);
  case 4:
    return field->is_signed ? (uint64_t)(int32_t)cursor_u32(bytes) : cursor_u32(bytes);
  case 2:
    return field->is_signed ? (uint64_t)(int16_t)cursor_u16(bytes) : cursor_u16(bytes);
  default:
    return field->is_signed ? (uint64_t)(int8_t)cursor_u8(bytes) : cursor_u8(bytes);
  }
}

uint64_t field_number(const struct event_field *field, const uint8_t *data, size_t size) {
  struct cursor bytes = field_bytes(field, data, size);
  return field ? field_next_number(field, &bytes) : 0;
}

struct cursor field_text(const struct event_field *field, const uint8_t *data, size_t size) {
  struct cursor bytes = field_bytes(field, data, size);
  bytes.end = bytes.at + strnlen((const char *)bytes.at, cursor_left(&bytes));
  return bytes;
}

bool event_type_fits(const struct event_type *type, const uint8_t *data, size_t size) {
  for (size_t i = 0; i < type->field_count; i++)
    if (field_bytes(&type->fields[i], data, size).failed)
      return false;
  return true;
}
