#include "formats/page.h"

#include "base/array.h"
#include "formats/input_limits.h"
#include "formats/json_scan.h"
#include "formats/page_slots.h"
#include "profile/renumbering.h"
#include <errno.h>

// clang-format off
#define PAGE_KEYS(KEY) \
  KEY(title) KEY(quality) KEY(host) KEY(time_name) KEY(event_name) KEY(count_name) KEY(count_unit) \
  KEY(period_ns) KEY(start_unix_ns) KEY(duration_ns) KEY(slot_ns) KEY(lacks_threads) \
  KEY(longer_than_ns) KEY(has_wakers) KEY(lost_waits) KEY(thinned_waits) KEY(dropped_waits) \
  KEY(wait_lead_ns) KEY(waits) \
  KEY(mappings) KEY(functions) KEY(locations) KEY(lines) KEY(stacks) KEY(threads) \
  KEY(thread_groups) KEY(states) KEY(samples) KEY(slots)
// clang-format on
#define AS_NUMBER(name) KEY_##name,
#define AS_TEXT(name) #name,

enum key {
  PAGE_KEYS(AS_NUMBER) KEY_COUNT
};

static const char *const keys[] = {PAGE_KEYS(AS_TEXT)};

enum {
  TEXTS_AT_ONCE = KEY_count_unit + 1
};

struct reader {
  struct profile *profile;
  bool is_packed;
  struct cursor values[KEY_COUNT]; // what is still to read of each; one that is wrong has failed
  struct renumbering mappings, functions, locations, stacks, threads;
  bool has_groups;
  struct buffer texts[TEXTS_AT_ONCE];
  struct profile_line *lines;
  size_t line_capacity;
  // Of packed samples.
  struct interner states;
  struct page_rates rates;
  uint64_t last_stack;
};

static void reader_free(struct reader *reader) {
  free(reader->mappings.ours);
  free(reader->functions.ours);
  free(reader->locations.ours);
  free(reader->stacks.ours);
  free(reader->threads.ours);
  for (size_t i = 0; i < ARRAY_SIZE(reader->texts); i++)
    buffer_free(&reader->texts[i]);
  free(reader->lines);
  interner_free(&reader->states);
}

// The first key whose value was wrong, or NULL.
static const char *damaged_key(const struct reader *reader) {
  for (size_t i = 0; i < KEY_COUNT; i++)
    if (reader->values[i].failed)
      return keys[i];
  return NULL;
}

static bool has_more(const struct reader *reader, enum key key) {
  return cursor_left(&reader->values[key]);
}

// It lasts until the next text of that `place`.
static const char *take_text(struct reader *reader, enum key key, size_t place) {
  const char *text = json_scan_text(&reader->values[key], &reader->texts[place]);
  if (reader->texts[place].failed)
    profile_fail(reader->profile);
  return text;
}

static uint64_t take_number(struct reader *reader, enum key key, uint64_t max) {
  uint64_t number = json_scan_number(&reader->values[key]);
  if (number > max)
    cursor_fail(&reader->values[key]);
  return MIN(number, max);
}

// A row of -1 is none.
static uint32_t resolve(struct reader *reader, enum key key, const struct renumbering *indexes,
                        uint64_t row, bool may_be_none) {
  if (row >= indexes->count && !(may_be_none && row == UINT64_MAX))
    cursor_fail(&reader->values[key]);
  return row < indexes->count ? indexes->ours[row] : PROFILE_NONE;
}

static uint32_t take_index(struct reader *reader, enum key key, const struct renumbering *indexes,
                           bool may_be_none) {
  uint64_t row = json_scan_word(&reader->values[key], "-1") ? UINT64_MAX
                                                            : take_number(reader, key, UINT32_MAX);
  return resolve(reader, key, indexes, row, may_be_none);
}

static uint32_t read_mapping(struct reader *reader) {
  struct profile_mapping mapping = {.path = take_text(reader, KEY_mappings, 0)};
  mapping.build_id = take_text(reader, KEY_mappings, 1);
  mapping.start = take_number(reader, KEY_mappings, UINT64_MAX);
  mapping.limit = take_number(reader, KEY_mappings, UINT64_MAX);
  mapping.offset = take_number(reader, KEY_mappings, UINT64_MAX);
  mapping.code = (enum profile_code)take_number(reader, KEY_mappings, PROFILE_CODE_RUNTIME);
  return profile_add_mapping(reader->profile, &mapping);
}

static uint32_t read_function(struct reader *reader) {
  struct profile_function function = {.name = take_text(reader, KEY_functions, 0)};
  function.system_name = take_text(reader, KEY_functions, 1);
  function.file = take_text(reader, KEY_functions, 2);
  return profile_add_function(reader->profile, &function);
}

static uint32_t read_location(struct reader *reader) {
  struct profile_location location = {take_index(reader, KEY_locations, &reader->mappings, true)};
  location.address = take_number(reader, KEY_locations, UINT64_MAX);
  // A line takes at least "0,0," but for the last comma.
  location.line_count =
      take_number(reader, KEY_locations, (cursor_left(&reader->values[KEY_lines]) + 1) / 4);
  if (!location.line_count)
    cursor_fail(&reader->values[KEY_locations]);
  if (ARRAY_RESERVE(reader->lines, reader->line_capacity, location.line_count) < 0)
    profile_fail(reader->profile);
  for (size_t i = 0; i < location.line_count && !profile_failed(reader->profile); i++) {
    reader->lines[i].function = take_index(reader, KEY_lines, &reader->functions, false);
    reader->lines[i].line = (uint32_t)take_number(reader, KEY_lines, UINT32_MAX);
  }
  location.lines = reader->lines;
  if (!reader->values[KEY_locations].failed && !reader->values[KEY_lines].failed &&
      !profile_failed(reader->profile))
    return profile_add_location(reader->profile, &location);
  reader->values[KEY_locations].at = reader->values[KEY_locations].end;
  return 0;
}

static uint32_t read_stack(struct reader *reader) {
  struct cursor *values = &reader->values[KEY_stacks];
  uint32_t caller, location;
  if (reader->is_packed) {
    caller = resolve(reader, KEY_stacks, &reader->stacks,
                     reader->stacks.count - page_take_digits(values), true);
    location = resolve(reader, KEY_stacks, &reader->locations, page_take_digits(values), false);
  } else {
    caller = take_index(reader, KEY_stacks, &reader->stacks, true);
    location = take_index(reader, KEY_stacks, &reader->locations, false);
  }
  return values->failed ? 0 : profile_add_stack(reader->profile, caller, location);
}

static uint32_t read_thread(struct reader *reader) {
  struct profile_thread thread = {.comm = take_text(reader, KEY_threads, 0)};
  thread.pid = (uint32_t)take_number(reader, KEY_threads, UINT32_MAX);
  thread.tid = (uint32_t)take_number(reader, KEY_threads, UINT32_MAX);
  if (reader->has_groups) {
    thread.cgroup = take_text(reader, KEY_thread_groups, 1);
    thread.container_id = take_text(reader, KEY_thread_groups, 2);
    thread.unit = take_text(reader, KEY_thread_groups, 3);
  }
  return profile_add_thread(reader->profile, &thread);
}

static int read_table(struct reader *reader, enum key key, struct renumbering *indexes,
                      uint32_t (*read_row)(struct reader *reader), struct error *error) {
  int result = damaged_key(reader) ? -EBADMSG : 0;
  while (result == 0 && has_more(reader, key)) {
    uint32_t index = read_row(reader);
    if (renumbering_append(indexes, index) < 0 || profile_failed(reader->profile))
      return ERROR(error, -ENOMEM, "out of memory");
    result = input_check_rows(indexes->count, error);
  }
  return result;
}

static struct profile_sample take_plain_sample(struct reader *reader) {
  struct profile_sample sample = {take_index(reader, KEY_samples, &reader->threads, false)};
  sample.stack = take_index(reader, KEY_samples, &reader->stacks, true);
  sample.state = take_text(reader, KEY_samples, 0);
  sample.count = take_number(reader, KEY_samples, UINT64_MAX);
  sample.time_ns = take_number(reader, KEY_samples, UINT64_MAX);
  sample.events = take_number(reader, KEY_samples, UINT64_MAX);
  return sample;
}

static struct profile_sample take_packed_sample(struct reader *reader) {
  struct cursor *values = &reader->values[KEY_samples];
  struct profile_sample sample = {
      resolve(reader, KEY_samples, &reader->threads, page_take_digits(values), false)};
  uint64_t step = page_take_digits(values);
  reader->last_stack += step % 2 ? ~(step / 2) : step / 2;
  sample.stack = resolve(reader, KEY_samples, &reader->stacks, reader->last_stack, true);
  uint64_t state = page_take_values(values, &sample, &reader->rates);
  if (state < reader->states.count)
    sample.state = interner_key(&reader->states, (uint32_t)state);
  else
    cursor_fail(values);
  return sample;
}

static void read_states(struct reader *reader) {
  while (has_more(reader, KEY_states)) {
    const char *state = take_text(reader, KEY_states, 0);
    uint32_t index;
    int result = interner_add(&reader->states, state, strlen(state), &index);
    if (result < 0)
      profile_fail(reader->profile);
    if (result == 0)
      cursor_fail(&reader->values[KEY_states]);
  }
}

static int read_samples(struct reader *reader, struct error *error) {
  struct cursor *samples = &reader->values[KEY_samples], *slots = &reader->values[KEY_slots];
  bool has_slots = profile_info(reader->profile)->slot_ns;
  struct page_rates slot_rates = {0};
  int result = damaged_key(reader) ? -EBADMSG : 0;
  while (result == 0 && cursor_left(samples) && !slots->failed) {
    struct profile_sample sample =
        reader->is_packed ? take_packed_sample(reader) : take_plain_sample(reader);
    if (samples->failed)
      return -EBADMSG;
    if (has_slots) {
      result = page_slots_decode_row(slots, &slot_rates, sample, reader->profile, error);
    } else {
      profile_add_sample(reader->profile, &sample);
      result = input_check_limits(reader->profile, error);
    }
  }
  if (result == 0 && has_slots && cursor_left(slots))
    cursor_fail(slots);
  return result;
}

static uint64_t take_optional(struct reader *reader, enum key key) {
  return has_more(reader, key) ? take_number(reader, key, UINT64_MAX) : 0;
}

static int read_waits(struct reader *reader, struct error *error) {
  uint64_t first_ns =
      profile_info(reader->profile)->start_unix_ns - take_optional(reader, KEY_wait_lead_ns);
  profile_count_dropped_waits(reader->profile, take_optional(reader, KEY_dropped_waits));
  struct cursor *values = &reader->values[KEY_waits];
  if (cursor_left(values))
    *values = json_scan_items(*values);
  while (cursor_left(values)) {
    struct profile_wait wait = {first_ns + json_scan_number(values)};
    wait.duration_ns = json_scan_number(values);
    wait.runnable_ns = json_scan_number(values);
    uint64_t state = json_scan_number(values), cause = json_scan_number(values);
    profile_wait_set_codes(&wait, state, cause, json_scan_number(values));
    wait.thread = take_index(reader, KEY_waits, &reader->threads, false);
    wait.stack = take_index(reader, KEY_waits, &reader->stacks, true);
    wait.waker_thread = take_index(reader, KEY_waits, &reader->threads, true);
    wait.waker_stack = take_index(reader, KEY_waits, &reader->stacks, true);
    if (!values->failed)
      profile_add_wait(reader->profile, &wait);
  }
  return input_check_limits(reader->profile, error);
}

static void read_info(struct reader *reader) {
  struct profile_info info = {
      .title = take_text(reader, KEY_title, KEY_title),
      .quality = take_text(reader, KEY_quality, KEY_quality),
      .host = has_more(reader, KEY_host) ? take_text(reader, KEY_host, KEY_host) : "",
      .time_name = take_text(reader, KEY_time_name, KEY_time_name),
      .event_name = take_text(reader, KEY_event_name, KEY_event_name),
      .count_name = take_text(reader, KEY_count_name, KEY_count_name),
      .count_unit = take_text(reader, KEY_count_unit, KEY_count_unit),
      .period_ns = take_number(reader, KEY_period_ns, UINT64_MAX),
      .start_unix_ns = take_number(reader, KEY_start_unix_ns, UINT64_MAX),
      .duration_ns = take_number(reader, KEY_duration_ns, UINT64_MAX),
      .slot_ns = take_optional(reader, KEY_slot_ns),
      .longer_than_ns = take_optional(reader, KEY_longer_than_ns),
      .lost_waits = take_optional(reader, KEY_lost_waits),
      .thinned_waits = take_optional(reader, KEY_thinned_waits),
      .has_wakers = json_scan_word(&reader->values[KEY_has_wakers], "true"),
      .lacks_threads = json_scan_word(&reader->values[KEY_lacks_threads], "true"),
  };
  profile_set_info(reader->profile, &info);
}

// Leaves the cursor on what lies between the quotes. Digits need no escapes.
static void open_digits(struct cursor *value) {
  const uint8_t *end = cursor_u8(value) == '"' ? memchr(value->at, '"', cursor_left(value)) : NULL;
  if (end)
    value->end = end;
  else
    cursor_fail(value);
}

static void open_tables(struct reader *reader) {
  reader->has_groups = has_more(reader, KEY_thread_groups);
  for (enum key key = KEY_mappings; key <= KEY_samples; key++)
    if (reader->is_packed && (key == KEY_stacks || key == KEY_samples))
      open_digits(&reader->values[key]);
    else if (key == KEY_states ? reader->is_packed : key != KEY_thread_groups || reader->has_groups)
      reader->values[key] = json_scan_items(reader->values[key]);
  if (profile_info(reader->profile)->slot_ns)
    open_digits(&reader->values[KEY_slots]);
}

static int read_profile(struct reader *reader, struct error *error) {
  read_info(reader);
  open_tables(reader);
  if (reader->is_packed)
    read_states(reader);
  int result;
  if ((result = read_table(reader, KEY_mappings, &reader->mappings, read_mapping, error)) < 0 ||
      (result = read_table(reader, KEY_functions, &reader->functions, read_function, error)) < 0 ||
      (result = read_table(reader, KEY_locations, &reader->locations, read_location, error)) < 0 ||
      (result = read_table(reader, KEY_stacks, &reader->stacks, read_stack, error)) < 0 ||
      (result = read_table(reader, KEY_threads, &reader->threads, read_thread, error)) < 0)
    return result;
  return read_samples(reader, error) ?: read_waits(reader, error);
}

static int find_tables(struct reader *reader, const char *text, struct error *error) {
  const char *start = strstr(text, "id=\"sonde-data\"");
  if (!start)
    return ERROR(error, -EINVAL, "this page was not written by sonde, and holds no profile");
  start = strchr(start, '>');
  const char *end = start ? strchr(++start, '<') : NULL;
  if (!end)
    return ERROR(error, -ENODATA, "the page is cut short; copy the file again");
  struct cursor root = cursor_make(start, (size_t)(end - start)), parts[3];
  json_scan_members(&root, (const char *const[]){"version", "old", "profile"}, 3, parts);
  uint64_t version = json_scan_number(&parts[0]);
  if (version > PAGE_PACKED_VERSION)
    return ERROR(error, -ENOTSUP, "a newer sonde wrote this page; upgrade to read it");
  if (cursor_left(&parts[1]))
    return ERROR(error, -EINVAL, INPUT_IS_A_COMPARISON);
  reader->is_packed = version == PAGE_PACKED_VERSION;
  json_scan_members(&parts[2], keys, KEY_COUNT, reader->values);
  return root.failed || parts[0].failed || parts[2].failed
             ? ERROR(error, -EBADMSG, "the page's data is not valid JSON, or has no profile")
             : 0;
}

int page_read(struct profile *profile, const char *text, struct error *error) {
  CLEANUP(reader_free) struct reader reader = {.profile = profile};
  int result = find_tables(&reader, text, error);
  if (result < 0)
    return result;
  result = read_profile(&reader, error);
  const char *key = damaged_key(&reader);
  return key ? ERROR(error, -EBADMSG, "the page's data is damaged at \"%s\"", key) : result;
}
