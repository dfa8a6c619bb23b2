// Messages may come in any order, so the file is scanned once for each kind, referents first.
#include "formats/pprof.h"

#include "base/array.h"
#include "base/cursor.h"
#include "base/table.h"
#include "base/text.h"
#include "formats/input.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

// Limit: text that a pprof file's rows refer to, counting each use. Past it: refused.
#define LIMIT_PPROF_TEXT_USE_BYTES (512 * MIB)
// Limit: sample types in a pprof file. Past it: refused.
#define LIMIT_PPROF_SAMPLE_TYPES 64

struct field {
  uint64_t number;
  enum wire_type type;
  uint64_t value;      // of a varint
  struct cursor bytes; // the payload; for a varint, its encoding, so it reads like a packed list
};

// The varint fields of one message, by field number.
struct scalars {
  uint64_t of[PPROF_DEFAULT_SAMPLE_TYPE + 1];
};

struct sample_type {
  const char *name, *unit;
};

enum {
  NO_COLUMN = LIMIT_PPROF_SAMPLE_TYPES // in a sample's values, always zero
};

// After the first failure, `result` is set and nothing more is added to the profile.
struct reader {
  struct profile *profile;
  struct cursor file;
  struct error *error;
  int result;

  struct buffer text; // every string, terminated
  size_t *string_starts, string_count, string_capacity, text_used;
  struct sample_type types[LIMIT_PPROF_SAMPLE_TYPES];
  size_t type_count, count_column, time_column, event_column;
  struct profile_info info;
  struct interner kernel_paths, jit_paths, runtime_paths;
  struct table mappings, functions, locations; // from id to index
  struct profile_line *lines;
  size_t line_capacity, lines_read;
  uint32_t *frames;
  size_t frame_capacity;
};

static void reader_free(struct reader *reader) {
  buffer_free(&reader->text);
  free(reader->string_starts);
  interner_free(&reader->kernel_paths);
  interner_free(&reader->jit_paths);
  interner_free(&reader->runtime_paths);
  table_free(&reader->mappings);
  table_free(&reader->functions);
  table_free(&reader->locations);
  free(reader->lines);
  free(reader->frames);
}

#define FAIL(reader, code, ...)                                                                    \
  ((void)((reader)->result || ((reader)->result = ERROR((reader)->error, code, __VA_ARGS__))))
#define FAIL_DAMAGED(reader, ...) FAIL(reader, -EBADMSG, "its pprof data is damaged: " __VA_ARGS__)

static bool check_memory(struct reader *reader, int result) {
  if (result < 0)
    FAIL(reader, -ENOMEM, "out of memory");
  return !reader->result;
}

static bool check_rows(struct reader *reader, size_t rows) {
  if (!reader->result)
    reader->result = input_check_rows(rows, reader->error);
  return !reader->result;
}

static bool next_field(struct reader *reader, struct cursor *message, struct field *field) {
  if (reader->result || !cursor_left(message))
    return false;
  uint64_t tag = cursor_varint(message);
  *field = (struct field){.number = tag >> 3, .type = tag & 7, .bytes = *message};
  if (field->type == WIRE_VARINT) {
    field->value = cursor_varint(message);
    field->bytes.end = message->at;
  } else if (field->type == WIRE_BYTES) {
    field->bytes = cursor_slice(message, cursor_varint(message));
  } else if (field->type == WIRE_FIXED64 || field->type == WIRE_FIXED32) {
    field->bytes = cursor_slice(message, field->type == WIRE_FIXED64 ? 8 : 4);
  } else {
    cursor_fail(message);
  }
  if (message->failed || !field->number)
    FAIL(reader, -EBADMSG, "it is not pprof, folded stacks or a sonde page, or it is cut short");
  return !reader->result;
}

// The next element of a repeated number, packed or not.
static bool next_number(struct reader *reader, struct cursor *list, uint64_t *value) {
  if (reader->result || !cursor_left(list))
    return false;
  *value = cursor_varint(list);
  if (list->failed)
    FAIL_DAMAGED(reader, "a number is cut short");
  return !list->failed;
}

static struct scalars read_scalars(struct reader *reader, struct cursor message) {
  struct scalars scalars = {0};
  for (struct field field; next_field(reader, &message, &field);)
    if (field.number < ARRAY_SIZE(scalars.of))
      scalars.of[field.number] = field.value;
  return scalars;
}

static void for_each(struct reader *reader, unsigned number,
                     void (*read)(struct reader *reader, struct cursor message)) {
  struct cursor file = reader->file;
  size_t rows = 0;
  for (struct field field; next_field(reader, &file, &field);)
    if (field.number == number && check_rows(reader, ++rows))
      read(reader, field.bytes);
}

static void read_string(struct reader *reader, struct cursor bytes) {
  if (!check_memory(reader, ARRAY_RESERVE(reader->string_starts, reader->string_capacity,
                                          reader->string_count + 1)))
    return;
  reader->string_starts[reader->string_count++] = reader->text.size;
  buffer_append(&reader->text, bytes.at, cursor_left(&bytes));
  buffer_append_byte(&reader->text, 0);
  check_memory(reader, reader->text.failed ? -ENOMEM : 0);
}

static const char *string_at(struct reader *reader, uint64_t index) {
  if (index >= reader->string_count)
    FAIL_DAMAGED(reader, "string %" PRIu64 " is missing", index);
  if (reader->result)
    return "";
  const char *text = (const char *)reader->text.data + reader->string_starts[index];
  reader->text_used += strlen(text);
  if (reader->text_used > LIMIT_PPROF_TEXT_USE_BYTES)
    FAIL(reader, -E2BIG, "its names add up to more than %u MiB, which is the limit",
         LIMIT_PPROF_TEXT_USE_BYTES / MIB);
  return text;
}

// A table holds no NULL, and this keeps PROFILE_NONE from becoming one on any machine.
static void remember(struct reader *reader, struct table *table, uint64_t id, uint32_t index) {
  check_memory(reader, table_put(table, id, (void *)(uintptr_t)(uint32_t)(index + 2)));
}

static uint32_t recall(struct reader *reader, const struct table *table, const char *kind,
                       uint64_t id) {
  void *entry = table_get(table, id);
  if (!entry)
    FAIL_DAMAGED(reader, "%s %" PRIu64 " is missing", kind, id);
  return (uint32_t)(uintptr_t)entry - 2;
}

static struct sample_type read_value_type(struct reader *reader, struct cursor message) {
  struct scalars type = read_scalars(reader, message);
  return (struct sample_type){string_at(reader, type.of[VALUE_TYPE_NAME]),
                              string_at(reader, type.of[VALUE_TYPE_UNIT])};
}

static void read_sample_type(struct reader *reader, struct cursor message) {
  if (reader->type_count == LIMIT_PPROF_SAMPLE_TYPES)
    FAIL(reader, -E2BIG, "it has more than %d sample types", LIMIT_PPROF_SAMPLE_TYPES);
  else
    reader->types[reader->type_count++] = read_value_type(reader, message);
}

static void read_period_type(struct reader *reader, struct cursor message) {
  if (strcmp(read_value_type(reader, message).unit, "nanoseconds") != 0)
    reader->info.period_ns = 0;
}

static const char *after(const char *text, const char *prefix) {
  return text_starts_with(text, prefix) ? text + strlen(prefix) : NULL;
}

static void read_comments(struct reader *reader, struct cursor list) {
  for (uint64_t index; next_number(reader, &list, &index);) {
    const char *comment = string_at(reader, index), *rest;
    if ((rest = after(comment, PPROF_TITLE_COMMENT)))
      reader->info.title = rest;
    else if ((rest = after(comment, PPROF_QUALITY_COMMENT)))
      reader->info.quality = rest;
    else if ((rest = after(comment, PPROF_KERNEL_COMMENT)))
      check_memory(reader, interner_text(&reader->kernel_paths, rest) ? 0 : -ENOMEM);
    else if ((rest = after(comment, PPROF_JIT_COMMENT)))
      check_memory(reader, interner_text(&reader->jit_paths, rest) ? 0 : -ENOMEM);
    else if ((rest = after(comment, PPROF_RUNTIME_COMMENT)))
      check_memory(reader, interner_text(&reader->runtime_paths, rest) ? 0 : -ENOMEM);
  }
}

static size_t column_named(const struct reader *reader, const char *name) {
  for (size_t i = 0; i < reader->type_count; i++)
    if (strcasecmp(reader->types[i].name, name) == 0)
      return i;
  return NO_COLUMN;
}

static size_t other_column_in(const struct reader *reader, const char *unit) {
  for (size_t i = 0; i < reader->type_count; i++)
    if (i != reader->count_column && strcmp(reader->types[i].unit, unit) == 0)
      return i;
  return NO_COLUMN;
}

static void fail_for_value(struct reader *reader, const char *value) {
  AUTO_BUFFER struct buffer names = {0};
  for (size_t i = 0; i < reader->type_count; i++)
    buffer_printf(&names, "%s%.40s", i ? ", " : "", reader->types[i].name);
  FAIL(reader, -ENOENT, "it has no value \"%s\", only %s", value, buffer_text(&names));
}

// Samples are counted where the file has them, and otherwise what pprof itself would show.
static void choose_columns(struct reader *reader, const char *value, const char *usual) {
  size_t column = column_named(reader, value ? value : "samples");
  if (column == NO_COLUMN && value)
    fail_for_value(reader, value);
  if (reader->result || !reader->type_count)
    return;
  if (column == NO_COLUMN)
    column = column_named(reader, usual);
  reader->count_column = column == NO_COLUMN ? reader->type_count - 1 : column;
  reader->info.count_name = reader->types[reader->count_column].name;
  reader->info.count_unit = reader->types[reader->count_column].unit;
  if (strcmp(reader->info.count_name, "samples") != 0)
    return;
  reader->time_column = other_column_in(reader, "nanoseconds");
  reader->event_column = other_column_in(reader, "count");
  if (reader->time_column != NO_COLUMN)
    reader->info.time_name = reader->types[reader->time_column].name;
  if (reader->event_column != NO_COLUMN)
    reader->info.event_name = reader->types[reader->event_column].name;
}

static void read_info(struct reader *reader, const char *value) {
  struct scalars file = read_scalars(reader, reader->file);
  if (*string_at(reader, 0))
    FAIL_DAMAGED(reader, "the first string is not empty");
  reader->info.start_unix_ns = file.of[PPROF_TIME_NANOS];
  reader->info.duration_ns = file.of[PPROF_DURATION_NANOS];
  reader->info.period_ns = file.of[PPROF_PERIOD];
  for_each(reader, PPROF_PERIOD_TYPE, read_period_type);
  for_each(reader, PPROF_COMMENT, read_comments);
  for_each(reader, PPROF_SAMPLE_TYPE, read_sample_type);
  choose_columns(reader, value, string_at(reader, file.of[PPROF_DEFAULT_SAMPLE_TYPE]));
}

static void read_mapping(struct reader *reader, struct cursor message) {
  struct scalars fields = read_scalars(reader, message);
  struct profile_mapping mapping = {
      .path = string_at(reader, fields.of[MAPPING_FILENAME]),
      .build_id = string_at(reader, fields.of[MAPPING_BUILD_ID]),
      .start = fields.of[MAPPING_START],
      .limit = fields.of[MAPPING_LIMIT],
      .offset = fields.of[MAPPING_OFFSET],
  };
  uint32_t unused;
  size_t length = strlen(mapping.path);
  if (interner_find(&reader->kernel_paths, mapping.path, length, &unused) ||
      text_starts_with(mapping.path, "[kernel"))
    mapping.code = PROFILE_CODE_KERNEL;
  else if (interner_find(&reader->jit_paths, mapping.path, length, &unused))
    mapping.code = PROFILE_CODE_JIT;
  else if (interner_find(&reader->runtime_paths, mapping.path, length, &unused))
    mapping.code = PROFILE_CODE_RUNTIME;
  bool is_blank = !length && !*mapping.build_id && !mapping.limit && !mapping.code;
  remember(reader, &reader->mappings, fields.of[MAPPING_ID],
           is_blank ? PROFILE_NONE : profile_add_mapping(reader->profile, &mapping));
}

static void read_function(struct reader *reader, struct cursor message) {
  struct scalars fields = read_scalars(reader, message);
  struct profile_function function = {
      .name = string_at(reader, fields.of[FUNCTION_NAME]),
      .system_name = string_at(reader, fields.of[FUNCTION_SYSTEM_NAME]),
      .file = string_at(reader, fields.of[FUNCTION_FILENAME]),
  };
  if (!*function.name)
    function.name = function.system_name;
  remember(reader, &reader->functions, fields.of[FUNCTION_ID],
           profile_add_function(reader->profile, &function));
}

// Stands in for the function of a location that its producer did not symbolize.
static uint32_t name_by_address(struct reader *reader, const struct profile_location *location) {
  char name[256];
  snprintf(name, sizeof name, "0x%" PRIx64, location->address);
  if (location->mapping != PROFILE_NONE && !profile_failed(reader->profile)) {
    const struct profile_mapping *mapping = profile_mapping(reader->profile, location->mapping);
    if (*mapping->path && location->address >= mapping->start)
      snprintf(name, sizeof name, "%.200s+0x%" PRIx64, basename(mapping->path),
               location->address - mapping->start + mapping->offset);
  }
  return profile_add_function(reader->profile, &(struct profile_function){.name = name});
}

static void add_line(struct reader *reader, struct profile_location *location, uint32_t function,
                     uint64_t number) {
  if (check_rows(reader, ++reader->lines_read) &&
      check_memory(reader,
                   ARRAY_RESERVE(reader->lines, reader->line_capacity, location->line_count + 1)))
    reader->lines[location->line_count++] =
        (struct profile_line){function, number <= UINT32_MAX ? (uint32_t)number : 0};
}

static void read_location(struct reader *reader, struct cursor message) {
  struct scalars fields = read_scalars(reader, message);
  struct profile_location location = {.mapping = PROFILE_NONE,
                                      .address = fields.of[LOCATION_ADDRESS]};
  // pprof itself forgives a missing mapping.
  if (table_get(&reader->mappings, fields.of[LOCATION_MAPPING_ID]))
    location.mapping = recall(reader, &reader->mappings, "mapping", fields.of[LOCATION_MAPPING_ID]);
  for (struct field field; next_field(reader, &message, &field);) {
    if (field.number != LOCATION_LINE)
      continue;
    struct scalars line = read_scalars(reader, field.bytes);
    uint64_t id = line.of[LINE_FUNCTION_ID];
    if (id)
      add_line(reader, &location, recall(reader, &reader->functions, "function", id),
               line.of[LINE_NUMBER]);
  }
  if (!location.line_count)
    add_line(reader, &location, name_by_address(reader, &location), 0);
  location.lines = reader->lines;
  if (!reader->result)
    remember(reader, &reader->locations, fields.of[LOCATION_ID],
             profile_add_location(reader->profile, &location));
}

static uint32_t label_id(const char *text, uint64_t number) {
  if (*text && text_to_u64(text, UINT32_MAX, &number) < 0)
    return 0;
  return number <= UINT32_MAX ? (uint32_t)number : 0;
}

static void read_label(struct reader *reader, struct cursor message, struct profile_thread *thread,
                       struct profile_sample *sample, const char **host) {
  struct scalars label = read_scalars(reader, message);
  const char *key = string_at(reader, label.of[LABEL_KEY]);
  const char *text = string_at(reader, label.of[LABEL_TEXT]);
  bool names_thread = strcmp(key, "thread") == 0 || strcmp(key, "thread_name") == 0;
  if (strcmp(key, "comm") == 0 || (names_thread && !thread->comm))
    thread->comm = text;
  else if (strcmp(key, "pid") == 0)
    thread->pid = label_id(text, label.of[LABEL_NUMBER]);
  else if (strcmp(key, "tid") == 0)
    thread->tid = label_id(text, label.of[LABEL_NUMBER]);
  else if (strcmp(key, "state") == 0)
    sample->state = text;
  else if (strcmp(key, "cgroup") == 0)
    thread->cgroup = text;
  else if (strcmp(key, "container_id") == 0)
    thread->container_id = text;
  else if (strcmp(key, "unit") == 0)
    thread->unit = text;
  else if (strcmp(key, "host") == 0)
    *host = text;
}

// A profile merged from several machines belongs to none of them.
static void note_host(struct reader *reader, const char *host) {
  if (!reader->info.host)
    reader->info.host = host;
  else if (strcmp(reader->info.host, host) != 0)
    reader->info.host = "";
}

static void read_frames(struct reader *reader, struct cursor list, size_t *depth) {
  for (uint64_t id; next_number(reader, &list, &id);)
    if (check_rows(reader, *depth + 1) &&
        check_memory(reader, ARRAY_RESERVE(reader->frames, reader->frame_capacity, *depth + 1)))
      reader->frames[(*depth)++] = recall(reader, &reader->locations, "location", id);
}

static void read_sample(struct reader *reader, struct cursor message) {
  struct profile_thread thread = {0};
  struct profile_sample sample = {.stack = PROFILE_NONE};
  uint64_t values[NO_COLUMN + 1] = {0};
  const char *host = "";
  size_t depth = 0, value_count = 0;
  for (struct field field; next_field(reader, &message, &field);) {
    if (field.number == SAMPLE_LOCATION_ID)
      read_frames(reader, field.bytes, &depth);
    else if (field.number == SAMPLE_LABEL)
      read_label(reader, field.bytes, &thread, &sample, &host);
    else if (field.number == SAMPLE_VALUE)
      for (uint64_t value; next_number(reader, &field.bytes, &value); value_count++)
        if (value_count < NO_COLUMN)
          values[value_count] = value;
  }
  if (value_count != reader->type_count)
    FAIL_DAMAGED(reader, "a sample has %zu values, not %zu", value_count, reader->type_count);
  sample.count = values[reader->count_column];
  sample.time_ns = values[reader->time_column];
  sample.events = values[reader->event_column];
  if ((sample.count | sample.time_ns | sample.events) > INT64_MAX)
    FAIL(reader, -ERANGE, "it has negative values, so %s", INPUT_IS_A_COMPARISON);
  if (reader->result)
    return;

  note_host(reader, host);
  while (depth-- > 0)
    sample.stack = profile_add_stack(reader->profile, sample.stack, reader->frames[depth]);
  sample.thread = profile_add_thread(reader->profile, &thread);
  profile_add_sample(reader->profile, &sample);
  reader->result = input_check_limits(reader->profile, reader->error);
}

int pprof_read(struct profile *profile, const void *data, size_t size, const char *value,
               struct error *error) {
  CLEANUP(reader_free)
  struct reader reader = {.profile = profile,
                          .file = cursor_make(data, size),
                          .error = error,
                          .count_column = NO_COLUMN,
                          .time_column = NO_COLUMN,
                          .event_column = NO_COLUMN};
  for_each(&reader, PPROF_STRING, read_string);
  read_info(&reader, value);
  for_each(&reader, PPROF_MAPPING, read_mapping);
  for_each(&reader, PPROF_FUNCTION, read_function);
  for_each(&reader, PPROF_LOCATION, read_location);
  for_each(&reader, PPROF_SAMPLE, read_sample);
  profile_set_info(profile, &reader.info);
  return reader.result;
}
