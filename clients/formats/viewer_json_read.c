#include "formats/viewer_json.h"

#include "base/clock.h"
#include "base/text.h"
#include "formats/input_limits.h"
#include "formats/json_scan.h"
#include "profile/call_frames.h"
#include "profile/renumbering.h"
#include <errno.h>

struct reader {
  struct profile *profile;
  struct error *error;
  int result;
  bool is_damaged;
  uint64_t period_ns;
  struct buffer scratch, other_scratch;
  struct interner strings;
  struct renumbering string_ids, sources, mappings, functions, function_mappings, locations, stacks;
};

static void reader_free(struct reader *reader) {
  buffer_free(&reader->scratch);
  buffer_free(&reader->other_scratch);
  interner_free(&reader->strings);
  const struct renumbering *all[] = {
      &reader->string_ids, &reader->sources, &reader->mappings,         &reader->functions,
      &reader->locations,  &reader->stacks,  &reader->function_mappings};
  for (size_t i = 0; i < ARRAY_SIZE(all); i++)
    free(all[i]->ours);
}

// The value of one key of an object.
static struct cursor member(struct cursor object, const char *key) {
  struct cursor value;
  json_scan_members(&object, &key, 1, &value);
  value.failed |= object.failed;
  return value;
}

static struct cursor column(struct cursor table, const char *key) {
  return json_scan_items(member(table, key));
}

// Whether to go on with the next of these values. Notes any failure so far.
static bool has_more(struct reader *reader, const struct cursor *values) {
  reader->is_damaged |= values->failed;
  reader->result = reader->result ?: input_check_limits(reader->profile, reader->error);
  return cursor_left(values) && !reader->is_damaged && !reader->result;
}

static uint64_t take_number(struct reader *reader, struct cursor *values) {
  uint64_t number = json_scan_number(values);
  reader->is_damaged |= values->failed;
  return number;
}

static const char *text_at(struct reader *reader, struct cursor object, const char *key,
                           struct buffer *scratch) {
  struct cursor value = member(object, key);
  const char *text = cursor_left(&value) ? json_scan_text(&value, scratch) : "";
  reader->is_damaged |= value.failed;
  return text;
}

static uint64_t number_at(struct reader *reader, struct cursor object, const char *key) {
  struct cursor value = member(object, key);
  return take_number(reader, &value);
}

static uint32_t take_index(struct reader *reader, struct cursor *values,
                           const struct renumbering *indexes, bool may_be_none) {
  if (may_be_none && (json_scan_word(values, "null") || json_scan_word(values, "-1")))
    return PROFILE_NONE;
  uint64_t index = take_number(reader, values);
  reader->is_damaged |= index >= indexes->count;
  return reader->is_damaged ? PROFILE_NONE : indexes->ours[index];
}

static void define(struct reader *reader, struct renumbering *indexes, uint32_t index) {
  if (renumbering_append(indexes, index) < 0)
    profile_fail(reader->profile);
  reader->result = reader->result ?: input_check_rows(indexes->count, reader->error);
}

static const char *keep_text(struct reader *reader, const char *text) {
  const char *kept = interner_text(&reader->strings, text);
  if (!kept)
    profile_fail(reader->profile);
  return kept ? kept : "";
}

static void read_info(struct reader *reader, struct cursor object) {
  struct profile_info info = {0};
  const struct {
    const char *key, **text;
  } texts[] = {{"title", &info.title},
               {"quality", &info.quality},
               {"time_name", &info.time_name},
               {"count_name", &info.count_name},
               {"count_unit", &info.count_unit}};
  for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
    *texts[i].text = keep_text(reader, text_at(reader, object, texts[i].key, &reader->scratch));
  reader->period_ns = info.period_ns = number_at(reader, object, "period_ns");
  info.start_unix_ns = number_at(reader, object, "start_unix_ns");
  info.duration_ns = number_at(reader, object, "duration_ns");
  info.slot_ns = number_at(reader, object, "slot_ns");
  profile_set_info(reader->profile, &info);
}

static uint32_t add_location(struct reader *reader, uint32_t mapping, struct profile_line line) {
  return profile_add_location(reader->profile, &(struct profile_location){mapping, 0, &line, 1});
}

// The last frame of a waiting thread's stack is its state.
static void add_sample(struct reader *reader, struct timed_sample timed) {
  static const char *const states[] = {"[runnable]", "[sleeping]", "[disk wait]",
                                       "[stopped]",  "[waiting]",  "[in kernel]"};
  struct profile *profile = reader->profile;
  if (reader->is_damaged || profile_failed(profile))
    return;
  struct profile_stack stack = profile_stack(profile, timed.sample.stack);
  const char *name =
      profile_function(profile, profile_location(profile, stack.location).lines->function)->name;
  char state[16] = "";
  for (size_t i = 0; name[0] == '[' && i < ARRAY_SIZE(states); i++)
    if (strcmp(name, states[i]) == 0) {
      text_copy(state, strlen(name) - 1, name + 1);
      timed.sample.stack = stack.caller;
    }
  timed.sample.state = state;
  profile_add_timed(profile, timed);
}

static void read_speedscope_frames(struct reader *reader, struct cursor frames) {
  while (has_more(reader, &frames)) {
    struct cursor frame = json_scan_value(&frames);
    const char *name = text_at(reader, frame, "name", &reader->scratch);
    uint32_t mapping = PROFILE_NONE;
    if (text_ends_with(name, FOLDED_KERNEL_SUFFIX)) {
      reader->scratch.size = strlen(name) - strlen(FOLDED_KERNEL_SUFFIX);
      name = buffer_text(&reader->scratch);
      mapping = profile_add_mapping(
          reader->profile,
          &(struct profile_mapping){.path = "[kernel]", .code = PROFILE_CODE_KERNEL});
    }
    struct profile_function function = {
        name, .file = text_at(reader, frame, "file", &reader->other_scratch)};
    define(reader, &reader->locations,
           add_location(reader, mapping,
                        (struct profile_line){profile_add_function(reader->profile, &function)}));
  }
}

// Its name is "COMM (TID)".
static uint32_t read_speedscope_thread(struct reader *reader, struct cursor object) {
  char comm[LIMIT_PROFILE_TEXT_BYTES];
  TEXT_COPY(comm, text_at(reader, object, "name", &reader->scratch));
  char *bracket = strrchr(comm, '('), *end = NULL;
  uint32_t tid = bracket && bracket > comm ? (uint32_t)strtoul(bracket + 1, &end, 10) : 0;
  if (tid && strcmp(end, ")") == 0)
    bracket[-1] = 0;
  return profile_add_thread(reader->profile, &(struct profile_thread){comm, .tid = tid});
}

static void read_speedscope_profile(struct reader *reader, struct cursor object) {
  if (text_ends_with(text_at(reader, object, "name", &reader->scratch),
                     ")" SPEEDSCOPE_WAITS_SUFFIX))
    return;
  uint32_t thread = read_speedscope_thread(reader, object);
  uint64_t at_ns = number_at(reader, object, "startValue"), period_ns = reader->period_ns;
  struct cursor weights = column(object, "weights");
  for (struct cursor samples = column(object, "samples"); has_more(reader, &samples);) {
    uint64_t weight = take_number(reader, &weights);
    struct timed_sample timed = {{thread, PROFILE_NONE, .count = weight}, at_ns};
    at_ns += weight;
    struct cursor frames = json_scan_items(json_scan_value(&samples));
    while (has_more(reader, &frames)) {
      uint32_t location = take_index(reader, &frames, &reader->locations, false);
      timed.sample.stack = profile_add_stack(reader->profile, timed.sample.stack, location);
    }
    if (period_ns) {
      timed.sample.count = MAX(weight / period_ns + (weight % period_ns > period_ns / 2), 1U);
      timed.sample.time_ns = weight;
    }
    if (timed.sample.stack != PROFILE_NONE)
      add_sample(reader, timed);
    if (!reader->is_damaged)
      profile_fold_if_full(reader->profile);
  }
}

static void read_speedscope(struct reader *reader, struct cursor shared, struct cursor profiles) {
  // Only weights that are times give the samples' times.
  if (!reader->period_ns)
    profile_keep_times(reader->profile, PROFILE_TIMES_NONE);
  read_speedscope_frames(reader, column(shared, "frames"));
  for (profiles = json_scan_items(profiles); has_more(reader, &profiles);)
    read_speedscope_profile(reader, json_scan_value(&profiles));
}

static const char *string_of(const struct reader *reader, uint32_t id) {
  return id == PROFILE_NONE ? "" : interner_key(&reader->strings, id);
}

static void read_firefox_names(struct reader *reader, struct cursor shared,
                               struct cursor libraries) {
  for (struct cursor strings = column(shared, "stringArray"); has_more(reader, &strings);) {
    const char *text = json_scan_text(&strings, &reader->scratch);
    uint32_t id = 0;
    if (interner_add(&reader->strings, text, strlen(text), &id) < 0)
      profile_fail(reader->profile);
    define(reader, &reader->string_ids, id);
  }
  for (struct cursor files = column(member(shared, "sources"), "filename");
       has_more(reader, &files);)
    define(reader, &reader->sources, take_index(reader, &files, &reader->string_ids, false));
  for (libraries = json_scan_items(libraries); has_more(reader, &libraries);) {
    struct cursor library = json_scan_value(&libraries);
    struct profile_mapping mapping = {text_at(reader, library, "path", &reader->scratch)};
    define(reader, &reader->mappings, profile_add_mapping(reader->profile, &mapping));
  }
  struct cursor table = member(shared, "funcTable");
  struct cursor sources = column(table, "source"), resources = column(table, "resource");
  for (struct cursor names = column(table, "name"); has_more(reader, &names);) {
    struct profile_function function = {
        string_of(reader, take_index(reader, &names, &reader->string_ids, false))};
    function.file = string_of(reader, take_index(reader, &sources, &reader->sources, true));
    define(reader, &reader->functions, profile_add_function(reader->profile, &function));
    define(reader, &reader->function_mappings,
           take_index(reader, &resources, &reader->mappings, true));
  }
}

static void read_firefox_stacks(struct reader *reader, struct cursor shared) {
  static const enum profile_code codes[] = {[FRAME_KERNEL] = PROFILE_CODE_KERNEL,
                                            [FRAME_JIT] = PROFILE_CODE_JIT,
                                            [FRAME_RUNTIME] = PROFILE_CODE_RUNTIME};
  struct cursor table = member(shared, "frameTable");
  struct cursor lines = column(table, "line"), categories = column(table, "category");
  for (struct cursor functions = column(table, "func"); has_more(reader, &functions);) {
    struct cursor again = functions;
    struct profile_line line = {take_index(reader, &functions, &reader->functions, false)};
    uint32_t mapping = take_index(reader, &again, &reader->function_mappings, false);
    line.line = json_scan_word(&lines, "null") ? 0 : (uint32_t)take_number(reader, &lines);
    uint64_t kind = take_number(reader, &categories) - FIREFOX_FIRST_CATEGORY;
    if (mapping != PROFILE_NONE && kind < ARRAY_SIZE(codes) && codes[kind])
      mapping = profile_add_mapping(
          reader->profile,
          &(struct profile_mapping){profile_mapping(reader->profile, mapping)->path,
                                    .code = codes[kind]});
    define(reader, &reader->locations, add_location(reader, mapping, line));
  }
  table = member(shared, "stackTable");
  struct cursor callers = column(table, "prefix");
  for (struct cursor frames = column(table, "frame"); has_more(reader, &frames);) {
    uint32_t caller = take_index(reader, &callers, &reader->stacks, true);
    uint32_t location = take_index(reader, &frames, &reader->locations, false);
    define(reader, &reader->stacks, profile_add_stack(reader->profile, caller, location));
  }
}

static uint64_t take_ms_as_ns(struct reader *reader, struct cursor *values) {
  struct cursor value = json_scan_value(values);
  char text[32];
  text_copy(text, MIN(cursor_left(&value) + 1, sizeof text), (const char *)value.at);
  double time_ms = strtod(text, NULL);
  reader->is_damaged |= values->failed || !(time_ms >= 0);
  return reader->is_damaged ? 0 : (uint64_t)(MIN(time_ms, 1e13) * 1000 + 0.5) * NS_PER_US;
}

static void read_firefox_thread(struct reader *reader, struct cursor object) {
  struct profile_thread identity = {
      text_at(reader, object, "name", &reader->scratch),
      (uint32_t)strtoul(text_at(reader, object, "pid", &reader->other_scratch), NULL, 10),
      (uint32_t)number_at(reader, object, "tid")};
  uint32_t thread = profile_add_thread(reader->profile, &identity);
  struct cursor table = member(object, "samples");
  struct cursor times = column(table, "time"), weights = column(table, "weight");
  for (struct cursor stacks = column(table, "stack"); has_more(reader, &stacks);) {
    struct timed_sample timed = {{thread, take_index(reader, &stacks, &reader->stacks, false)}};
    timed.sample.count = take_number(reader, &weights);
    timed.sample.time_ns = timed.sample.count * reader->period_ns;
    timed.at_ns = take_ms_as_ns(reader, &times);
    add_sample(reader, timed);
  }
}

int viewer_json_read(struct profile *profile, const char *text, struct error *error) {
  enum {
    INFO,
    SHARED,
    PROFILES,
    THREADS,
    LIBRARIES,
    KEYS
  };
  static const char *const keys[] = {"sonde", "shared", "profiles", "threads", "libs"};
  CLEANUP(reader_free) struct reader reader = {profile, error};
  text = strchr(text, '{');
  struct cursor root = cursor_make(text, strlen(text)), values[KEYS];
  json_scan_members(&root, keys, KEYS, values);
  if (root.failed)
    return ERROR(error, -EBADMSG, "it is not valid JSON, or it is cut short");
  if (!cursor_left(&values[INFO]))
    return ERROR(error, -EINVAL,
                 "it is JSON that sonde did not write as a profile; from another tool, give pprof "
                 "or folded stacks");
  read_info(&reader, values[INFO]);
  if (cursor_left(&values[PROFILES])) {
    read_speedscope(&reader, values[SHARED], values[PROFILES]);
  } else {
    read_firefox_names(&reader, values[SHARED], values[LIBRARIES]);
    read_firefox_stacks(&reader, values[SHARED]);
    for (struct cursor threads = json_scan_items(values[THREADS]); has_more(&reader, &threads);)
      read_firefox_thread(&reader, json_scan_value(&threads));
  }
  return reader.result ?: reader.is_damaged ? ERROR(error, -EBADMSG, "its data is damaged") : 0;
}
