#include "formats/page.h"

#include "base/array.h"
#include "formats/input.h"
#include "formats/page_slots.h"
#include <errno.h>
#include <json.h>
#include <string.h>

// Limit: values in a page that is read. Past it: refused.
#define LIMIT_PAGE_VALUES 16000000U

// What each row of a table became in the profile, where equal rows merge.
struct indexes {
  uint32_t *of;
  size_t count;
};

// One table, read value by value.
struct values {
  const char *name;
  json_object *array;
  size_t next, count;
};

struct reader {
  struct profile *profile;
  json_object *root, *data;
  const char *damaged; // the first key whose value was wrong
  struct indexes mappings, functions, locations, stacks, threads;
  struct values line_values, group_values;
  struct profile_line *lines;
  size_t line_capacity;
};

static void reader_free(struct reader *reader) {
  json_object_put(reader->root);
  free(reader->mappings.of);
  free(reader->functions.of);
  free(reader->locations.of);
  free(reader->stacks.of);
  free(reader->threads.of);
  free(reader->lines);
}

static bool expect(struct reader *reader, const char *name, bool condition) {
  if (!condition && !reader->damaged)
    reader->damaged = name;
  return condition;
}

static bool reader_is_sound(const struct reader *reader) {
  return !reader->damaged && !profile_failed(reader->profile);
}

static const char *as_text(struct reader *reader, const char *name, json_object *value) {
  bool is_text = json_object_is_type(value, json_type_string);
  return expect(reader, name, is_text) ? json_object_get_string(value) : "";
}

static uint64_t as_number(struct reader *reader, const char *name, json_object *value,
                          uint64_t max) {
  bool fits = json_object_is_type(value, json_type_int) && json_object_get_int64(value) >= 0 &&
              json_object_get_uint64(value) <= max;
  return expect(reader, name, fits) ? json_object_get_uint64(value) : 0;
}

static bool has_key(const struct reader *reader, const char *key) {
  return json_object_object_get_ex(reader->data, key, NULL);
}

static const char *text_at(struct reader *reader, const char *key) {
  return as_text(reader, key, json_object_object_get(reader->data, key));
}

static uint64_t number_at(struct reader *reader, const char *key) {
  return as_number(reader, key, json_object_object_get(reader->data, key), UINT64_MAX);
}

static struct values open_table(struct reader *reader, const char *name, size_t columns) {
  struct values values = {name, json_object_object_get(reader->data, name)};
  if (expect(reader, name, json_object_is_type(values.array, json_type_array)))
    values.count = json_object_array_length(values.array);
  expect(reader, name, values.count % columns == 0);
  return values;
}

static json_object *take(struct values *values) {
  return values->next < values->count ? json_object_array_get_idx(values->array, values->next++)
                                      : NULL;
}

static const char *take_text(struct reader *reader, struct values *values) {
  return as_text(reader, values->name, take(values));
}

static uint64_t take_number(struct reader *reader, struct values *values, uint64_t max) {
  return as_number(reader, values->name, take(values), max);
}

static uint32_t take_index(struct reader *reader, struct values *values,
                           const struct indexes *indexes, bool may_be_none) {
  json_object *value = take(values);
  if (may_be_none && json_object_get_int64(value) == -1)
    return PROFILE_NONE;
  uint64_t index = as_number(reader, values->name, value, UINT32_MAX);
  return expect(reader, values->name, index < indexes->count) ? indexes->of[index] : PROFILE_NONE;
}

static uint32_t read_mapping(struct reader *reader, struct values *values) {
  struct profile_mapping mapping = {.path = take_text(reader, values)};
  mapping.build_id = take_text(reader, values);
  mapping.start = take_number(reader, values, UINT64_MAX);
  mapping.limit = take_number(reader, values, UINT64_MAX);
  mapping.offset = take_number(reader, values, UINT64_MAX);
  mapping.code = (enum profile_code)take_number(reader, values, PROFILE_CODE_RUNTIME);
  return profile_add_mapping(reader->profile, &mapping);
}

static uint32_t read_function(struct reader *reader, struct values *values) {
  struct profile_function function = {.name = take_text(reader, values)};
  function.system_name = take_text(reader, values);
  function.file = take_text(reader, values);
  return profile_add_function(reader->profile, &function);
}

static uint32_t read_location(struct reader *reader, struct values *values) {
  struct values *lines = &reader->line_values;
  struct profile_location location = {take_index(reader, values, &reader->mappings, true)};
  location.address = take_number(reader, values, UINT64_MAX);
  location.line_count = take_number(reader, values, lines->count / PAGE_LINE_COLUMNS);
  if (ARRAY_RESERVE(reader->lines, reader->line_capacity, location.line_count) < 0)
    profile_fail(reader->profile);
  if (!expect(reader, values->name, location.line_count > 0) || !reader_is_sound(reader))
    return 0;
  for (size_t i = 0; i < location.line_count; i++) {
    reader->lines[i].function = take_index(reader, lines, &reader->functions, false);
    reader->lines[i].line = (uint32_t)take_number(reader, lines, UINT32_MAX);
  }
  location.lines = reader->lines;
  return profile_add_location(reader->profile, &location);
}

static uint32_t read_stack(struct reader *reader, struct values *values) {
  uint32_t caller = take_index(reader, values, &reader->stacks, true);
  uint32_t location = take_index(reader, values, &reader->locations, false);
  return profile_add_stack(reader->profile, caller, location);
}

static uint32_t read_thread(struct reader *reader, struct values *values) {
  struct profile_thread thread = {.comm = take_text(reader, values)};
  thread.pid = (uint32_t)take_number(reader, values, UINT32_MAX);
  thread.tid = (uint32_t)take_number(reader, values, UINT32_MAX);
  if (reader->group_values.array) {
    thread.cgroup = take_text(reader, &reader->group_values);
    thread.container_id = take_text(reader, &reader->group_values);
    thread.unit = take_text(reader, &reader->group_values);
  }
  return profile_add_thread(reader->profile, &thread);
}

static void read_table(struct reader *reader, const char *name, size_t columns,
                       struct indexes *indexes,
                       uint32_t (*read_row)(struct reader *reader, struct values *values)) {
  struct values values = open_table(reader, name, columns);
  indexes->of = calloc(values.count / columns + 1, sizeof *indexes->of);
  if (!indexes->of) {
    profile_fail(reader->profile);
    return;
  }
  while (values.next < values.count && reader_is_sound(reader)) {
    uint32_t index = read_row(reader, &values);
    indexes->of[indexes->count++] = index;
  }
}

static int read_samples(struct reader *reader, struct error *error) {
  bool has_slots = profile_info(reader->profile)->slot_ns != 0;
  struct page_slots_decoder slots = {has_slots ? text_at(reader, "slots") : ""};
  int result = 0;
  struct values values = open_table(reader, "samples", PAGE_SAMPLE_COLUMNS);
  while (values.next < values.count && reader_is_sound(reader) && result == 0) {
    struct profile_sample sample = {take_index(reader, &values, &reader->threads, false)};
    sample.stack = take_index(reader, &values, &reader->stacks, true);
    sample.state = take_text(reader, &values);
    sample.count = take_number(reader, &values, UINT64_MAX);
    sample.time_ns = take_number(reader, &values, UINT64_MAX);
    sample.events = take_number(reader, &values, UINT64_MAX);
    if (has_slots)
      result = page_slots_decode_row(&slots, sample, reader->profile, error);
    else
      profile_add_sample(reader->profile, &sample);
    expect(reader, "slots", !slots.is_damaged);
  }
  if (result == 0 && reader_is_sound(reader))
    expect(reader, "slots", !*slots.text);
  return result;
}

static int read_profile(struct reader *reader, struct error *error) {
  struct profile_info info = {
      .title = text_at(reader, "title"),
      .quality = text_at(reader, "quality"),
      .time_name = text_at(reader, "time_name"),
      .event_name = text_at(reader, "event_name"),
      .count_name = text_at(reader, "count_name"),
      .count_unit = text_at(reader, "count_unit"),
      .period_ns = number_at(reader, "period_ns"),
      .start_unix_ns = number_at(reader, "start_unix_ns"),
      .duration_ns = number_at(reader, "duration_ns"),
      .host = has_key(reader, "host") ? text_at(reader, "host") : "",
      .slot_ns = has_key(reader, "slot_ns") ? number_at(reader, "slot_ns") : 0,
  };
  profile_set_info(reader->profile, &info);
  reader->line_values = open_table(reader, "lines", PAGE_LINE_COLUMNS);
  if (has_key(reader, "thread_groups"))
    reader->group_values = open_table(reader, "thread_groups", PAGE_GROUP_COLUMNS);
  read_table(reader, "mappings", PAGE_MAPPING_COLUMNS, &reader->mappings, read_mapping);
  read_table(reader, "functions", PAGE_FUNCTION_COLUMNS, &reader->functions, read_function);
  read_table(reader, "locations", PAGE_LOCATION_COLUMNS, &reader->locations, read_location);
  read_table(reader, "stacks", PAGE_STACK_COLUMNS, &reader->stacks, read_stack);
  read_table(reader, "threads", PAGE_THREAD_COLUMNS, &reader->threads, read_thread);
  return read_samples(reader, error);
}

// json-c spends about 64 bytes on a number, 6 times that on an array and 16 times on an object.
// Punctuation inside names is counted too, as json-c's idea of a string is wider than JSON's.
static size_t weigh(const char *json, const char *end) {
  size_t weight = 0;
  for (; json < end; json++)
    weight += *json == ',' ? 1 : *json == '[' ? 6 : *json == '{' ? 16 : 0;
  return weight;
}

static int parse_data(struct reader *reader, const char *text, struct error *error) {
  const char *start = strstr(text, "id=\"sonde-data\"");
  if (!start)
    return ERROR(error, -EINVAL, "this page was not written by sonde, and holds no profile");
  start = strchr(start, '>');
  const char *end = start ? strchr(++start, '<') : NULL;
  if (!end)
    return ERROR(error, -ENODATA, "the page is cut short; copy the file again");
  if (weigh(start, end) > LIMIT_PAGE_VALUES)
    return ERROR(error, -E2BIG, "the page has more than %u values, which is the limit",
                 LIMIT_PAGE_VALUES);
  json_tokener *tokener = json_tokener_new();
  if (!tokener)
    return ERROR(error, -ENOMEM, "out of memory");
  reader->root = json_tokener_parse_ex(tokener, start, (int)(end - start));
  json_tokener_free(tokener);
  return reader->root ? 0 : ERROR(error, -EBADMSG, "the page's data is not valid JSON");
}

int page_read(struct profile *profile, const char *text, struct error *error) {
  CLEANUP(reader_free) struct reader reader = {.profile = profile};
  int result = parse_data(&reader, text, error);
  if (result < 0)
    return result;
  reader.data = reader.root;
  if (number_at(&reader, "version") > PAGE_DATA_VERSION)
    return ERROR(error, -ENOTSUP, "a newer sonde wrote this page; upgrade to read it");
  if (json_object_object_get(reader.root, "old"))
    return ERROR(error, -EINVAL, INPUT_IS_A_COMPARISON);
  reader.data = json_object_object_get(reader.root, "profile");
  result = read_profile(&reader, error);
  if (reader.damaged)
    return ERROR(error, -EBADMSG, "the page's data is damaged at \"%s\"", reader.damaged);
  return result;
}
