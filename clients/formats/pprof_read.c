// Messages may come in any order, so the file is read twice. The first pass keeps all but the
// samples, which are most of it; that is then scanned once for each kind, referents first.
#include "formats/pprof.h"
#include <pb.h>

#include "base/array.h"
#include "base/cursor.h"
#include "base/table.h"
#include "base/text.h"
#include "formats/input_limits.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

// Limit: text that a pprof file's rows refer to, counting each use. Past it: refused.
#define LIMIT_PPROF_TEXT_USE_BYTES (512 * MIB)
// Limit: sample types in a pprof file. Past it: refused.
#define LIMIT_PPROF_SAMPLE_TYPES 64

struct field {
  uint64_t number;
  pb_wire_type_t type;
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
  BYTES_FOR_A_ROW = 64,                 // in judging how far a file has inflated
  NO_COLUMN = LIMIT_PPROF_SAMPLE_TYPES, // in a sample's values, always zero
};

// After the first failure, `result` is set and nothing more is added to the profile.
struct reader {
  struct profile *profile;
  struct input_stream *stream;
  struct buffer tables; // the file without its samples and strings
  struct error *error;
  int result;

  struct interner texts;
  uint32_t *strings; // each an id in `texts`
  size_t string_count, string_capacity, text_used;
  struct sample_type types[LIMIT_PPROF_SAMPLE_TYPES];
  size_t type_count, count_column, time_column, event_column;
  struct profile_info info;
  struct interner kernel_paths, jit_paths, runtime_paths;
  struct table mappings, functions, locations; // from id to index
  struct profile_line *lines;
  size_t line_capacity, lines_read;
  uint32_t *dense_locations; // those whose ids count up from 1, as is usual
  size_t dense_count, dense_capacity;
  struct interner thread_keys;       // of struct profile_thread, with our own texts
  uint32_t *threads, *frames, *path; // the last has the previous sample's stacks, from the root
  size_t thread_capacity, frame_capacity, path_capacity, path_depth;
};

static void reader_free(struct reader *reader) {
  buffer_free(&reader->tables);
  interner_free(&reader->texts);
  free(reader->strings);
  free(reader->dense_locations);
  interner_free(&reader->thread_keys);
  free(reader->threads);
  free(reader->path);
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
    reader->result = input_check_expansion(rows, reader->stream->file_size, reader->error);
  return !reader->result;
}

static bool next_field(struct reader *reader, struct cursor *message, struct field *field) {
  if (reader->result || !cursor_left(message))
    return false;
  uint64_t tag = cursor_varint(message);
  *field = (struct field){.number = tag >> 3, .type = tag & 7, .bytes = *message};
  if (field->type == PB_WT_VARINT) {
    field->value = cursor_varint(message);
    field->bytes.end = message->at;
  } else if (field->type == PB_WT_STRING) {
    field->bytes = cursor_slice(message, cursor_varint(message));
  } else if (field->type == PB_WT_64BIT || field->type == PB_WT_32BIT) {
    field->bytes = cursor_slice(message, field->type == PB_WT_64BIT ? 8 : 4);
  } else {
    cursor_fail(message);
  }
  if (message->failed || !field->number)
    FAIL(reader, -EBADMSG, "it is not pprof or another kind of profile, or it is cut short");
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
  struct cursor file = cursor_make(reader->tables.data, reader->tables.size);
  size_t rows = 0;
  for (struct field field; next_field(reader, &file, &field);)
    if (field.number == number && check_rows(reader, ++rows))
      read(reader, field.bytes);
}

// The next field of the file itself, valid until the next call. `whole` has its tag too.
static bool next_in_stream(struct reader *reader, struct cursor *whole, struct field *field) {
  struct input_stream *stream = reader->stream;
  buffer_consume(&stream->window, cursor_left(whole));
  reader->result = reader->result ?: input_stream_fill(stream, 2 * VARINT_MAX_BYTES, reader->error);
  struct cursor head = cursor_make(stream->window.data, stream->window.size);
  uint64_t size = (cursor_varint(&head) & 7) == PB_WT_STRING ? cursor_varint(&head) : 0;
  if (size > LIMIT_INPUT_PIECE_BYTES)
    FAIL(reader, -E2BIG,
         "it is not pprof, or has a message of more than %u MiB, which is the limit",
         LIMIT_INPUT_PIECE_BYTES / MIB);
  reader->result =
      reader->result ?: input_stream_fill(stream, size + 2 * VARINT_MAX_BYTES, reader->error);
  struct cursor rest = *whole = cursor_make(stream->window.data, stream->window.size);
  bool has_field = next_field(reader, &rest, field);
  whole->end = rest.at;
  return has_field;
}

static void read_string(struct reader *reader, struct cursor bytes) {
  // The profile cuts what is longer.
  size_t size = MIN(cursor_left(&bytes), (size_t)LIMIT_PROFILE_TEXT_BYTES + 1),
         known = reader->texts.count;
  if (check_rows(reader, reader->string_count + 1) &&
      check_memory(reader, ARRAY_RESERVE(reader->strings, reader->string_capacity,
                                         reader->string_count + 1)) &&
      check_memory(reader, interner_add(&reader->texts, bytes.at, size,
                                        &reader->strings[reader->string_count])))
    reader->string_count++;
  reader->text_used += reader->texts.count > known ? size : 0;
}

static void read_tables(struct reader *reader) {
  struct cursor whole = cursor_make(NULL, 0);
  for (struct field field; next_in_stream(reader, &whole, &field);) {
    if (field.number == PPROF_STRING)
      read_string(reader, field.bytes);
    else if (field.number != PPROF_SAMPLE)
      buffer_append(&reader->tables, whole.at, cursor_left(&whole));
    check_memory(reader, reader->tables.failed ? -ENOMEM : 0);
    check_rows(reader, (reader->tables.size + reader->text_used) / BYTES_FOR_A_ROW);
  }
}

// For a text that is only compared. Equal ones are the same pointer.
static const char *peek_string(struct reader *reader, uint64_t index) {
  if (index >= reader->string_count)
    FAIL_DAMAGED(reader, "string %" PRIu64 " is missing", index);
  return reader->result ? "" : interner_key(&reader->texts, reader->strings[index]);
}

static const char *use_text(struct reader *reader, const char *text) {
  reader->text_used += text ? strlen(text) : 0;
  if (reader->text_used > LIMIT_PPROF_TEXT_USE_BYTES)
    FAIL(reader, -E2BIG, "its names add up to more than %u MiB, which is the limit",
         LIMIT_PPROF_TEXT_USE_BYTES / MIB);
  return text;
}

static const char *string_at(struct reader *reader, uint64_t index) {
  return use_text(reader, peek_string(reader, index));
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
  const char *unit = string_at(reader, read_scalars(reader, message).of[VALUE_TYPE_UNIT]);
  if (strcmp(unit, "nanoseconds") != 0)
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
  // Events are what shares are of, unless samples are asked for, or it is some other tool's count.
  size_t events = other_column_in(reader, "count"), shown = column_named(reader, usual);
  if (!value &&
      (reader->info.title || events == (shown == NO_COLUMN ? reader->type_count - 1 : shown)))
    reader->event_column = events;
  if (reader->time_column != NO_COLUMN)
    reader->info.time_name = reader->types[reader->time_column].name;
  if (reader->event_column != NO_COLUMN)
    reader->info.event_name = reader->types[reader->event_column].name;
}

static void read_info(struct reader *reader, const char *value) {
  struct scalars file = read_scalars(reader, cursor_make(reader->tables.data, reader->tables.size));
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
  if (reader->result)
    return;
  uint32_t index = profile_add_location(reader->profile, &location);
  if (fields.of[LOCATION_ID] != reader->dense_count + 1)
    remember(reader, &reader->locations, fields.of[LOCATION_ID], index);
  else if (check_memory(reader, ARRAY_RESERVE(reader->dense_locations, reader->dense_capacity,
                                              reader->dense_count + 1)))
    reader->dense_locations[reader->dense_count++] = index;
}

static uint32_t label_id(const char *text, uint64_t number) {
  if (*text && (strnlen(text, 16) == 16 || text_to_u64(text, UINT32_MAX, &number) < 0))
    return 0;
  return number <= UINT32_MAX ? (uint32_t)number : 0;
}

static void read_label(struct reader *reader, struct cursor message, struct profile_thread *thread,
                       struct profile_sample *sample, const char **host) {
  struct scalars label = read_scalars(reader, message);
  const char *key = peek_string(reader, label.of[LABEL_KEY]);
  const char *text = peek_string(reader, label.of[LABEL_TEXT]);
  bool names_thread = strcmp(key, "thread") == 0 || strcmp(key, "thread_name") == 0;
  if (strcmp(key, "comm") == 0 || (names_thread && !thread->comm))
    thread->comm = text;
  else if (strcmp(key, "pid") == 0)
    thread->pid = label_id(text, label.of[LABEL_NUMBER]);
  else if (strcmp(key, "tid") == 0)
    thread->tid = label_id(text, label.of[LABEL_NUMBER]);
  else if (strcmp(key, "state") == 0)
    sample->state = use_text(reader, text);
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
  else if (reader->info.host != host)
    reader->info.host = "";
}

static void read_frames(struct reader *reader, struct cursor list, size_t *depth) {
  // Each takes a byte or more.
  size_t most = MIN(*depth + cursor_left(&list), (size_t)LIMIT_INPUT_STACK_FRAMES + 1);
  if (!check_memory(reader, ARRAY_RESERVE(reader->frames, reader->frame_capacity, most)))
    return;
  for (uint64_t id; *depth < most && next_number(reader, &list, &id);)
    reader->frames[(*depth)++] = id - 1 < reader->dense_count
                                     ? reader->dense_locations[id - 1]
                                     : recall(reader, &reader->locations, "location", id);
  reader->result = reader->result ?: input_check_depth(*depth, reader->error);
}

// What it shares with the previous sample's need not be looked up.
static uint32_t add_stack(struct reader *reader, size_t depth) {
  uint32_t stack = PROFILE_NONE;
  size_t at = 0;
  if (!check_memory(reader, ARRAY_RESERVE(reader->path, reader->path_capacity, depth)))
    return stack;
  for (;
       at < MIN(depth, reader->path_depth) &&
       profile_stack(reader->profile, reader->path[at]).location == reader->frames[depth - 1 - at];
       at++)
    stack = reader->path[at];
  for (; at < depth; at++)
    stack = reader->path[at] =
        profile_add_stack(reader->profile, stack, reader->frames[depth - 1 - at]);
  reader->path_depth = depth;
  return stack;
}

static uint32_t add_thread(struct reader *reader, const struct profile_thread *thread) {
  uint32_t id;
  int added = ARRAY_RESERVE(reader->threads, reader->thread_capacity, reader->thread_keys.count + 1)
                  ?: interner_add(&reader->thread_keys, thread, sizeof *thread, &id);
  if (!check_memory(reader, added) || !check_rows(reader, reader->thread_keys.count))
    return 0;
  if (added) {
    const char *texts[] = {thread->comm, thread->cgroup, thread->container_id, thread->unit};
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
      use_text(reader, texts[i]);
    reader->threads[id] = profile_add_thread(reader->profile, thread);
  }
  return reader->threads[id];
}

static void read_sample(struct reader *reader, struct cursor message) {
  struct profile_thread thread = {0};
  struct profile_sample sample = {.stack = PROFILE_NONE};
  uint64_t values[NO_COLUMN + 1];
  values[NO_COLUMN] = 0;
  const char *host = peek_string(reader, 0);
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
  if (reader->result)
    return;
  sample.count = values[reader->count_column];
  sample.time_ns = values[reader->time_column];
  sample.events = values[reader->event_column];
  if ((sample.count | sample.time_ns | sample.events) > INT64_MAX)
    FAIL(reader, -ERANGE, "it has negative values, so %s", INPUT_IS_A_COMPARISON);
  if (reader->result)
    return;

  note_host(reader, host);
  sample.stack = add_stack(reader, depth);
  sample.thread = add_thread(reader, &thread);
  if (reader->result)
    return;
  profile_add_sample(reader->profile, &sample);
  int result = input_bound(reader->profile, reader->stream->file_size, reader->error);
  reader->result = MIN(result, 0);
  if (result)
    reader->path_depth = 0;
}

static void read_samples(struct reader *reader) {
  reader->result = reader->result ?: input_check_limits(reader->profile, reader->error)
                       ?: input_stream_rewind(reader->stream, reader->error);
  struct cursor whole = cursor_make(NULL, 0);
  for (struct field field; next_in_stream(reader, &whole, &field);)
    if (field.number == PPROF_SAMPLE)
      read_sample(reader, field.bytes);
}

int pprof_read(struct profile *profile, struct input_stream *stream, const char *value,
               struct error *error) {
  CLEANUP(reader_free)
  struct reader reader = {.profile = profile,
                          .stream = stream,
                          .error = error,
                          .count_column = NO_COLUMN,
                          .time_column = NO_COLUMN,
                          .event_column = NO_COLUMN};
  read_tables(&reader);
  read_info(&reader, value);
  for_each(&reader, PPROF_MAPPING, read_mapping);
  for_each(&reader, PPROF_FUNCTION, read_function);
  for_each(&reader, PPROF_LOCATION, read_location);
  buffer_free(&reader.tables);
  read_samples(&reader);
  profile_set_info(profile, &reader.info);
  return reader.result;
}
