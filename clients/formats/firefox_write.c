// The Firefox Profiler's "processed" format. Each table is an object of columns. The strings are
// the functions' names, then the modules' names, then the source files, then the markers' names.
#include "formats/viewer_json.h"

#include "base/clock.h"
#include "formats/flat_profile.h"
#include "formats/input_limits.h"
#include <errno.h>

#include <stdio.h>
#include <string.h>

enum {
  GECKO_FORMAT_VERSION = 33, // that went with FIREFOX_FORMAT_VERSION
  RESOURCE_IS_LIBRARY = 1,
  // A wait is drawn as one sample for each so much of it, as a sample has no length.
  SPAN_PIECE_MS = 50,
};

// A wait is an interval on its thread, as is the runnable time after it, and an instant on its
// waker.
enum marker_type {
  MARKER_WAIT,
  MARKER_IDLE,
  MARKER_RUNNABLE,
  MARKER_WAKE,
};

static const char *const marker_names[] = {"Wait", "Idle", "Runnable", "Wake-up"};

struct marker {
  const struct flat_wait *wait;
  enum marker_type type;
  uint32_t thread;
  uint64_t from_ns, to_ns;
};

struct writer {
  struct flat_profile flat;
  struct json_stream json;
  struct interner files;
  struct buffer times, weights;
  struct marker *markers; // by thread, then by time
  size_t marker_count, first_marker_name;
};

static void writer_free(struct writer *writer) {
  flat_profile_free(&writer->flat);
  interner_free(&writer->files);
  buffer_free(&writer->times);
  buffer_free(&writer->weights);
  free(writer->markers);
}

static void put_ms(struct json_stream *json, const char *key, uint64_t time_ns) {
  uint64_t micros = time_ns / NS_PER_US % 1000;
  json_stream_number(json, key, time_ns / NS_PER_MS);
  buffer_append(json->out,
                (char[]){'.', (char)('0' + micros / 100), (char)('0' + micros / 10 % 10),
                         (char)('0' + micros % 10)},
                4);
}

static void put_optional(struct json_stream *json, uint32_t index, const char *none) {
  if (index == PROFILE_NONE)
    json_stream_raw(json, NULL, none);
  else
    json_stream_number(json, NULL, index);
}

// A column in which `expression` puts the value of row `i`.
#define PUT_COLUMN(json, key, count, expression)                                                   \
  do {                                                                                             \
    json_stream_open(json, key, '[');                                                              \
    for (uint32_t i = 0; i < (count); i++)                                                         \
      (expression);                                                                                \
    json_stream_close(json, ']');                                                                  \
  } while (0)

static void put_constant(struct json_stream *json, const char *key, size_t count,
                         const char *value) {
  PUT_COLUMN(json, key, count, json_stream_raw(json, NULL, value));
}

static void put_sequence(struct json_stream *json, const char *key, size_t count, size_t first) {
  PUT_COLUMN(json, key, count, json_stream_number(json, NULL, first + i));
}

static void open_table(struct json_stream *json, const char *key, size_t length) {
  json_stream_open(json, key, '{');
  json_stream_number(json, "length", length);
}

static uint64_t interval_ns(const struct flat_profile *flat) {
  return MAX(flat_profile_period_ns(flat) ?: NS_PER_MS, NS_PER_US);
}

static void put_meta(struct writer *writer) {
  static const char *const categories[][2] = {
      {"Other", "grey"},
      [FIREFOX_FIRST_CATEGORY + FRAME_NATIVE] = {"Native", "yellow"},
      [FIREFOX_FIRST_CATEGORY + FRAME_KERNEL] = {"Kernel", "orange"},
      [FIREFOX_FIRST_CATEGORY + FRAME_JIT] = {"JIT", "green"},
      [FIREFOX_FIRST_CATEGORY + FRAME_RUNTIME] = {"Script", "blue"},
      [FIREFOX_FIRST_CATEGORY + FRAME_TRUNCATED] = {"Truncated", "red"},
      [FIREFOX_FIRST_CATEGORY + FRAME_THREAD] = {"Thread", "grey"},
      [FIREFOX_FIRST_CATEGORY + FRAME_STATE] = {"Not running", "lightblue"},
  };
  const struct profile_info *info = profile_info(writer->flat.profile);
  struct json_stream *json = &writer->json;
  json_stream_open(json, "meta", '{');
  json_stream_number(json, "version", GECKO_FORMAT_VERSION);
  json_stream_number(json, "preprocessedProfileVersion", FIREFOX_FORMAT_VERSION);
  json_stream_text(json, "product", *info->title ? info->title : "sonde");
  json_stream_text(json, "importedFrom", "sonde");
  put_ms(json, "interval", interval_ns(&writer->flat));
  put_ms(json, "startTime", info->start_unix_ns);
  json_stream_number(json, "processType", 0);
  json_stream_number(json, "stackwalk", 1);
  json_stream_raw(json, "symbolicated", "true");
  json_stream_raw(json, "symbolicationNotSupported", "true");
  json_stream_raw(json, "sourceCodeIsNotOnSearchfox", "true");
  json_stream_raw(
      json, "markerSchema",
      "[{\"name\":\"Wait\",\"display\":[\"marker-chart\",\"marker-table\"],"
      "\"chartLabel\":\"{marker.data.what}\",\"tableLabel\":\"{marker.data.what}\",\"fields\":["
      "{\"key\":\"what\",\"label\":\"What\",\"format\":\"string\"},"
      "{\"key\":\"state\",\"label\":\"State\",\"format\":\"string\"},"
      "{\"key\":\"waker\",\"label\":\"Woken by\",\"format\":\"string\"},"
      "{\"key\":\"woke\",\"label\":\"Woke\",\"format\":\"string\"}]}]");
  json_stream_open(json, "categories", '[');
  for (size_t i = 0; i < ARRAY_SIZE(categories); i++) {
    json_stream_open(json, NULL, '{');
    json_stream_text(json, "name", categories[i][0]);
    json_stream_text(json, "color", categories[i][1]);
    json_stream_raw(json, "subcategories", "[\"Other\"]");
    json_stream_close(json, '}');
  }
  json_stream_close(json, ']');
  json_stream_close(json, '}');
}

static void put_library(struct json_stream *json, const struct profile_mapping *mapping) {
  json_stream_open(json, NULL, '{');
  json_stream_text(json, "arch", "");
  json_stream_text(json, "name", basename(mapping->path));
  json_stream_text(json, "path", mapping->path);
  json_stream_text(json, "debugName", basename(mapping->path));
  json_stream_text(json, "debugPath", mapping->path);
  json_stream_text(json, "breakpadId", "");
  json_stream_text(json, "codeId", mapping->build_id);
  json_stream_close(json, '}');
}

static uint32_t source_of(struct writer *writer, const char *file) {
  uint32_t index = PROFILE_NONE;
  writer->json.out->failed |= *file && interner_add(&writer->files, file, strlen(file), &index) < 0;
  return index;
}

static void put_functions(struct writer *writer) {
  const struct flat_function *functions = writer->flat.functions;
  size_t count = writer->flat.function_keys.count;
  struct json_stream *json = &writer->json;
  open_table(json, "funcTable", count);
  put_sequence(json, "name", count, 0);
  PUT_COLUMN(json, "isJS", count,
             json_stream_raw(json, NULL, functions[i].kind == FRAME_RUNTIME ? "true" : "false"));
  put_constant(json, "relevantForJS", count, "false");
  PUT_COLUMN(json, "resource", count, put_optional(json, functions[i].mapping, "-1"));
  PUT_COLUMN(json, "source", count,
             put_optional(json, source_of(writer, functions[i].file), "null"));
  put_constant(json, "lineNumber", count, "null");
  put_constant(json, "columnNumber", count, "null");
  json_stream_close(json, '}');
}

static const struct flat_frame *frame_at(const struct flat_profile *flat, uint32_t index) {
  return interner_key(&flat->frames, index);
}

static void put_frames(struct writer *writer) {
  const struct flat_profile *flat = &writer->flat;
  size_t count = flat->frames.count;
  struct json_stream *json = &writer->json;
  open_table(json, "frameTable", count);
  PUT_COLUMN(json, "func", count, json_stream_number(json, NULL, frame_at(flat, i)->function));
  PUT_COLUMN(json, "line", count,
             put_optional(json, frame_at(flat, i)->line ?: PROFILE_NONE, "null"));
  PUT_COLUMN(json, "category", count,
             json_stream_number(json, NULL,
                                FIREFOX_FIRST_CATEGORY +
                                    flat->functions[frame_at(flat, i)->function].kind));
  put_constant(json, "subcategory", count, "0");
  put_constant(json, "address", count, "-1");
  put_constant(json, "inlineDepth", count, "0");
  put_constant(json, "nativeSymbol", count, "null");
  put_constant(json, "innerWindowID", count, "0");
  put_constant(json, "column", count, "null");
  json_stream_close(json, '}');
}

static void put_shared(struct writer *writer) {
  const struct flat_profile *flat = &writer->flat;
  size_t functions = flat->function_keys.count, mappings = profile_sizes(flat->profile).mappings;
  struct json_stream *json = &writer->json;
  PUT_COLUMN(json, "libs", mappings, put_library(json, profile_mapping(flat->profile, i)));
  json_stream_open(json, "shared", '{');
  put_functions(writer);
  put_frames(writer);
  open_table(json, "stackTable", flat->tree.stack_count);
  PUT_COLUMN(json, "frame", flat->tree.stack_count,
             json_stream_number(json, NULL, flat->tree.stacks[i].location));
  PUT_COLUMN(json, "prefix", flat->tree.stack_count,
             put_optional(json, flat->tree.stacks[i].caller, "null"));
  json_stream_close(json, '}');
  open_table(json, "resourceTable", mappings);
  put_sequence(json, "lib", mappings, 0);
  put_sequence(json, "name", mappings, functions);
  put_constant(json, "host", mappings, "null");
  PUT_COLUMN(json, "type", mappings, json_stream_number(json, NULL, RESOURCE_IS_LIBRARY));
  json_stream_close(json, '}');
  open_table(json, "sources", writer->files.count);
  put_constant(json, "uuid", writer->files.count, "null");
  put_sequence(json, "filename", writer->files.count, functions + mappings);
  json_stream_close(json, '}');
  json_stream_raw(json, "nativeSymbols",
                  "{\"length\":0,\"libIndex\":[],\"address\":[],\"name\":[],\"functionSize\":[]}");
  json_stream_open(json, "stringArray", '[');
  for (size_t i = 0; i < functions; i++)
    json_stream_text(json, NULL, flat->functions[i].name);
  for (uint32_t i = 0; i < mappings; i++)
    json_stream_text(json, NULL, basename(profile_mapping(flat->profile, i)->path));
  for (uint32_t i = 0; i < writer->files.count; i++)
    json_stream_text(json, NULL, interner_key(&writer->files, i));
  writer->first_marker_name = functions + mappings + writer->files.count;
  for (size_t i = 0; i < ARRAY_SIZE(marker_names); i++)
    json_stream_text(json, NULL, marker_names[i]);
  json_stream_close(json, ']');
  json_stream_close(json, '}');
}

static void put_built_column(struct json_stream *json, const char *key, struct buffer *values) {
  json_stream_open(json, key, '[');
  buffer_append(json->out, values->data, values->size);
  json_stream_close(json, ']');
  json->out->failed |= values->failed;
  buffer_clear(values);
}

// Samples without times are laid one after another.
static void put_samples(struct writer *writer, size_t first, size_t end) {
  const struct flat_profile *flat = &writer->flat;
  const struct profile_info *info = profile_info(flat->profile);
  struct json_stream *json = &writer->json, times = {&writer->times}, weights = {&writer->weights};
  uint64_t period_ns = flat_profile_period_ns(flat), time_ns = 0;
  bool has_spans = period_ns && info->slot_ns && strcmp(info->time_name, "wall") == 0;
  uint64_t piece = has_spans ? MAX(SPAN_PIECE_MS * NS_PER_MS / period_ns, 1U) : UINT64_MAX;
  size_t count = 0;
  json_stream_open(json, "samples", '{');
  json_stream_open(json, "stack", '[');
  for (const struct flat_sample *sample = flat->samples + first; sample < flat->samples + end;
       sample++) {
    uint64_t at_ns = sample->row->slot * info->slot_ns;
    for (uint64_t left = profile_weight(flat->profile, sample->row);
         left && !json->out->failed && profile_bytes_fit(json->out->size + writer->times.size);
         count++) {
      uint64_t weight = MIN(left, piece);
      time_ns = info->slot_ns ? MAX(time_ns, at_ns) : time_ns + interval_ns(flat);
      json_stream_number(json, NULL, sample->stack);
      put_ms(&times, NULL, time_ns);
      json_stream_number(&weights, NULL, weight);
      at_ns += weight * period_ns;
      left -= weight;
    }
  }
  json_stream_close(json, ']');
  put_built_column(json, "time", &writer->times);
  put_built_column(json, "weight", &writer->weights);
  json_stream_text(json, "weightType",
                   strcmp(info->count_unit, "bytes") == 0 ? "bytes" : "samples");
  json_stream_number(json, "length", count);
  json_stream_close(json, '}');
}

static int by_thread_and_time(const void *left, const void *right) {
  const struct marker *a = left, *b = right;
  return (a->thread > b->thread) - (a->thread < b->thread)
             ?: (a->from_ns > b->from_ns) - (a->from_ns < b->from_ns) ?: (a->wait > b->wait) - (a->wait < b->wait) ?: (int)a->type - (int)b->type;
}

static int make_markers(struct writer *writer) {
  const struct flat_profile *flat = &writer->flat;
  struct marker *next = writer->markers = calloc(3 * flat->wait_count + 1, sizeof *next);
  if (!next)
    return -ENOMEM;
  for (const struct flat_wait *at = flat->waits; at < flat->waits + flat->wait_count; at++) {
    *next++ = (struct marker){at, at->is_idle ? MARKER_IDLE : MARKER_WAIT, at->wait->thread,
                              at->from_ns, at->woken_ns};
    if (at->to_ns > at->woken_ns)
      *next++ = (struct marker){at, MARKER_RUNNABLE, at->wait->thread, at->woken_ns, at->to_ns};
    if (at->wait->waker_thread != PROFILE_NONE)
      *next++ =
          (struct marker){at, MARKER_WAKE, at->wait->waker_thread, at->woken_ns, at->woken_ns};
  }
  writer->marker_count = (size_t)(next - writer->markers);
  qsort(writer->markers, writer->marker_count, sizeof *next, by_thread_and_time);
  return 0;
}

static void put_marker_data(struct writer *writer, const struct marker *marker) {
  const struct profile *profile = writer->flat.profile;
  const struct profile_wait *wait = marker->wait->wait;
  struct json_stream *json = &writer->json;
  uint32_t stack = marker->type == MARKER_WAKE ? marker->wait->waker_stack : marker->wait->stack;
  json_stream_open(json, NULL, '{');
  json_stream_text(json, "type", "Wait");
  json_stream_text(json, "what",
                   marker->type == MARKER_RUNNABLE ? "waiting for a CPU" : marker->wait->name);
  if (marker->type == MARKER_WAKE) {
    json_stream_text(json, "woke", thread_label(profile, wait->thread).text);
  } else if (marker->type != MARKER_RUNNABLE) {
    json_stream_text(json, "state", thread_state_name(wait->state));
    json_stream_text(json, "waker", waker_label(profile, wait).text);
  }
  if (stack != PROFILE_NONE) {
    json_stream_open(json, "cause", '{');
    put_ms(json, "time", marker->from_ns);
    json_stream_number(json, "stack", stack);
    json_stream_close(json, '}');
  }
  json_stream_close(json, '}');
}

static void put_markers(struct writer *writer, const struct marker *markers, size_t count) {
  struct json_stream *json = &writer->json;
  open_table(json, "markers", count);
  PUT_COLUMN(json, "name", count,
             json_stream_number(json, NULL, writer->first_marker_name + markers[i].type));
  PUT_COLUMN(json, "startTime", count, put_ms(json, NULL, markers[i].from_ns));
  PUT_COLUMN(json, "endTime", count,
             markers[i].type == MARKER_WAKE ? json_stream_raw(json, NULL, "null")
                                            : put_ms(json, NULL, markers[i].to_ns));
  PUT_COLUMN(json, "phase", count, json_stream_number(json, NULL, markers[i].type != MARKER_WAKE));
  PUT_COLUMN(json, "category", count,
             json_stream_number(json, NULL, FIREFOX_FIRST_CATEGORY + FRAME_STATE));
  PUT_COLUMN(json, "data", count, put_marker_data(writer, &markers[i]));
  json_stream_close(json, '}');
}

// Leaves it open for its samples and markers.
static void open_thread(struct writer *writer, uint32_t index) {
  const struct profile_thread *thread = profile_thread(writer->flat.profile, index);
  const char *name = *thread->comm ? thread->comm : "[unnamed]";
  struct json_stream *json = &writer->json;
  char pid[16];
  snprintf(pid, sizeof pid, "%u", thread->pid);
  json_stream_open(json, NULL, '{');
  json_stream_text(json, "name", name);
  json_stream_text(json, "pid", pid);
  json_stream_number(json, "tid", thread->tid);
  json_stream_raw(json, "isMainThread",
                  thread->tid && thread->tid == thread->pid ? "true" : "false");
  if (thread->tid == thread->pid)
    json_stream_text(json, "processName", name);
  json_stream_text(json, "processType", "default");
  json_stream_number(json, "processStartupTime", 0);
  json_stream_raw(json, "processShutdownTime", "null");
  json_stream_number(json, "registerTime", 0);
  json_stream_raw(json, "unregisterTime", "null");
  json_stream_raw(json, "pausedRanges", "[]");
}

static void put_threads(struct writer *writer) {
  const struct flat_profile *flat = &writer->flat;
  for (size_t thread = 0, first = 0, marker = 0; thread < profile_sizes(flat->profile).threads;
       thread++) {
    size_t end = first < flat->sample_count && flat->samples[first].row->thread == thread
                     ? flat_profile_thread_end(flat, first)
                     : first;
    size_t count = 0;
    while (marker + count < writer->marker_count &&
           writer->markers[marker + count].thread == thread)
      count++;
    if ((end == first && !count) || !profile_bytes_fit(writer->json.out->size))
      continue;
    open_thread(writer, (uint32_t)thread);
    put_markers(writer, writer->markers + marker, count);
    put_samples(writer, first, end);
    json_stream_close(&writer->json, '}');
    first = end;
    marker += count;
  }
}

int firefox_write(const struct profile *profile, UNUSED const struct profile *old,
                  struct buffer *out, struct error *error) {
  CLEANUP(writer_free) struct writer writer = {.json = {out}};
  if (flat_profile_build(&writer.flat, profile, true) < 0 || make_markers(&writer) < 0)
    return ERROR(error, -ENOMEM, "out of memory");
  json_stream_open(&writer.json, NULL, '{');
  put_meta(&writer);
  flat_profile_put_info(&writer.flat, &writer.json);
  put_shared(&writer);
  json_stream_open(&writer.json, "threads", '[');
  put_threads(&writer);
  json_stream_close(&writer.json, ']');
  json_stream_close(&writer.json, '}');
  buffer_append_byte(out, '\n');
  if (!profile_bytes_fit(out->size))
    return ERROR(error, -EFBIG, "the Firefox Profiler's file would be too large");
  return input_check_rows(MAX(writer.flat.tree.stack_count, writer.flat.frames.count), error);
}
