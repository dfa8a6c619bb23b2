// A kind of trace event, as the target's kernel describes it, and checked access to its fields.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include <event-parse.h>

struct event_field {
  const char *name;
  char *json_key; // quoted, with its colon
  enum {
    FIELD_NUMBER,
    FIELD_TEXT,
    FIELD_ARRAY,
  } kind;
  enum {
    FIELD_FIXED,
    FIELD_TO_END,   // an array that fills the rest of the event
    FIELD_LOCATED,  // holds the length and the offset of its bytes
    FIELD_RELATIVE, // the same, with the offset counted from the field's end
  } place;
  bool is_signed;
  uint32_t offset, size, element_size;
};

// The events that say something about threads.
enum event_role {
  ROLE_NONE,
  ROLE_SWITCH,
  ROLE_WAKE,
  ROLE_NEW_TASK,
  ROLE_RENAME,
};

struct event_type {
  struct tep_event *parsed; // owned by the tep_handle
  char *name;               // SYSTEM:EVENT, printable
  char *json_name;          // the same, quoted
  struct buffer format;
  bool is_requested, is_filtered;
  enum event_role role;
  struct event_field tid; // of the thread that caused the event
  struct event_field *fields;
  size_t field_count;
  // Fields that the role needs. Any may be NULL.
  const struct event_field *pid, *comm, *old_comm, *clone_flags;
  const struct event_field *prev_pid, *prev_comm, *prev_state, *next_pid, *next_comm;
};

// From the payload of a TRACE_RECORD_FORMAT. Returns 0, -EPROTO or -ENOMEM.
int event_type_parse(struct tep_handle *tep, struct cursor record, struct event_type **type);
void event_type_free(struct event_type *type);

// The field's bytes within an event. Failed if they are not all there, or if `field` is NULL.
struct cursor field_bytes(const struct event_field *field, const uint8_t *data, size_t size);
// Reads one element, with its sign extended.
uint64_t field_next_number(const struct event_field *field, struct cursor *bytes);
// 0 if the field is not there.
uint64_t field_number(const struct event_field *field, const uint8_t *data, size_t size);
// Up to its NUL, if it has one.
struct cursor field_text(const struct event_field *field, const uint8_t *data, size_t size);

// Whether every field is within the event.
bool event_type_fits(const struct event_type *type, const uint8_t *data, size_t size);
