// One "sampled" profile for each thread. The format has weights and no times, so where a thread has
// no samples for a while, an empty stack fills the gap, which speedscope shows as idle. A thread
// with long waits has a second profile, of only those: each is its stack, what it waited for, its
// waker and the waker's stack.
#include "formats/viewer_json.h"

#include "base/array.h"
#include "formats/flat_profile.h"
#include <errno.h>
#include <string.h>

enum {
  SHORTEST_GAP_PERIODS = 2 // samples do not come exactly on time
};

struct writer {
  struct flat_profile flat;
  struct json_stream json;
  struct buffer weights, name;
  uint32_t *path;
  size_t path_capacity;
};

static void writer_free(struct writer *writer) {
  flat_profile_free(&writer->flat);
  buffer_free(&writer->weights);
  buffer_free(&writer->name);
  free(writer->path);
}

static void put_frames(struct writer *writer) {
  struct json_stream *json = &writer->json;
  json_stream_open(json, "shared", '{');
  json_stream_open(json, "frames", '[');
  for (size_t i = 0; i < writer->flat.function_keys.count; i++) {
    const struct flat_function *function = &writer->flat.functions[i];
    buffer_clear(&writer->name);
    buffer_printf(&writer->name, "%s%s", function->name,
                  function->kind == FRAME_KERNEL ? FOLDED_KERNEL_SUFFIX : "");
    json_stream_open(json, NULL, '{');
    json_stream_text(json, "name", buffer_text(&writer->name));
    if (*function->file)
      json_stream_text(json, "file", function->file);
    json_stream_close(json, '}');
  }
  json_stream_close(json, ']');
  json_stream_close(json, '}');
}

// Puts its frames in `path`, innermost first.
static int find_path(struct writer *writer, uint32_t stack, size_t *depth) {
  const struct stack_node *nodes = writer->flat.tree.stacks;
  for (; stack != PROFILE_NONE; stack = nodes[stack].caller) {
    if (ARRAY_RESERVE(writer->path, writer->path_capacity, *depth + 1) < 0)
      return -ENOMEM;
    writer->path[(*depth)++] = nodes[stack].location;
  }
  return 0;
}

static int put_stack(struct writer *writer, uint32_t stack) {
  size_t depth = 0;
  if (find_path(writer, stack, &depth) < 0)
    return -ENOMEM;
  json_stream_open(&writer->json, NULL, '[');
  while (depth--)
    json_stream_number(&writer->json, NULL, writer->path[depth]);
  json_stream_close(&writer->json, ']');
  return profile_bytes_fit(writer->json.out->size) ? 0 : -EFBIG;
}

static const char *unit_of(const struct flat_profile *flat) {
  const char *unit = profile_info(flat->profile)->count_unit;
  return flat_profile_period_ns(flat)                                     ? "nanoseconds"
         : strcmp(unit, "nanoseconds") == 0 || strcmp(unit, "bytes") == 0 ? unit
                                                                          : "none";
}

// With the name that is in `name`. Samples follow, and their weights gather in `weights`.
static void open_profile(struct writer *writer, const char *unit, uint64_t at) {
  struct json_stream *json = &writer->json;
  buffer_clear(&writer->weights);
  json_stream_open(json, NULL, '{');
  json_stream_text(json, "type", "sampled");
  json_stream_text(json, "name", buffer_text(&writer->name));
  json_stream_text(json, "unit", unit);
  json_stream_number(json, "startValue", at);
  json_stream_open(json, "samples", '[');
}

static int close_profile(struct writer *writer, uint64_t at) {
  struct json_stream *json = &writer->json;
  json_stream_close(json, ']');
  json_stream_open(json, "weights", '[');
  buffer_append(json->out, writer->weights.data, writer->weights.size);
  json_stream_close(json, ']');
  json_stream_number(json, "endValue", at);
  json_stream_close(json, '}');
  return writer->weights.failed || writer->name.failed ? -ENOMEM : 0;
}

static int put_thread(struct writer *writer, size_t first, size_t end) {
  const struct flat_profile *flat = &writer->flat;
  const struct profile_thread *thread =
      profile_thread(flat->profile, flat->samples[first].row->thread);
  uint64_t period_ns = flat_profile_period_ns(flat);
  uint64_t slot_ns = period_ns ? profile_info(flat->profile)->slot_ns : 0;
  uint64_t at = flat->samples[first].row->slot * slot_ns;
  struct json_stream *json = &writer->json, weights = {&writer->weights};
  buffer_clear(&writer->name);
  buffer_printf(&writer->name, thread->tid ? "%s (%u)" : "%s",
                *thread->comm ? thread->comm : "[unnamed]", thread->tid);
  open_profile(writer, unit_of(flat), at);
  int result = 0;
  for (const struct flat_sample *sample = flat->samples + first;
       result == 0 && sample < flat->samples + end; sample++) {
    uint64_t time_ns = sample->row->slot * slot_ns;
    if (time_ns > at + SHORTEST_GAP_PERIODS * period_ns) {
      json_stream_raw(json, NULL, "[]");
      json_stream_number(&weights, NULL, time_ns - at);
      at = time_ns;
    }
    uint64_t weight = period_ns ? sample->row->time_ns : profile_weight(flat->profile, sample->row);
    json_stream_number(&weights, NULL, weight);
    at += weight;
    result = put_stack(writer, sample->stack);
  }
  return close_profile(writer, at) ?: result;
}

// Every frame must be known before the first profile is written.
static int join_wakers(struct writer *writer) {
  struct flat_profile *flat = &writer->flat;
  int result = 0;
  for (struct flat_wait *at = flat->waits; result == 0 && at < flat->waits + flat->wait_count;
       at++) {
    uint32_t waker = at->waker_stack;
    at->waker_stack = at->stack; // from here on, that of the runnable time
    result = flat_profile_add_marker(flat, "runnable", &at->waker_stack)
                 ?: flat_profile_add_marker(flat, at->name, &at->stack);
    if (at->wait->cause == sonde_WaitCause_WAIT_CAUSE_UNKNOWN ||
        at->wait->state == sonde_ThreadState_THREAD_RUNNABLE)
      continue;
    buffer_clear(&writer->name);
    buffer_printf(&writer->name, "woken by %s", waker_label(flat->profile, at->wait).text);
    size_t depth = 0;
    result = result ?: flat_profile_add_marker(flat, buffer_text(&writer->name), &at->stack) ?: find_path(writer, waker, &depth);
    while (result == 0 && depth--)
      result = sample_table_add_stack(&flat->tree, at->stack, writer->path[depth], &at->stack);
  }
  return result;
}

// Returns where the next thread's waits begin in `*first`.
static int put_waits(struct writer *writer, size_t *first) {
  const struct flat_profile *flat = &writer->flat;
  uint32_t thread = flat->waits[*first].wait->thread;
  struct json_stream weights = {&writer->weights};
  buffer_clear(&writer->name);
  buffer_printf(&writer->name, "%s" SPEEDSCOPE_WAITS_SUFFIX,
                thread_label(flat->profile, thread).text);
  uint64_t at = 0;
  open_profile(writer, "nanoseconds", at);
  int result = 0;
  for (; *first < flat->wait_count && flat->waits[*first].wait->thread == thread; ++*first) {
    const struct flat_wait *wait = &flat->waits[*first];
    const uint64_t ends[] = {wait->from_ns, wait->woken_ns, wait->to_ns};
    const uint32_t stacks[] = {PROFILE_NONE, wait->stack, wait->waker_stack};
    for (size_t i = 0; result == 0 && i < ARRAY_SIZE(ends); i++)
      if (ends[i] > at) {
        json_stream_number(&weights, NULL, ends[i] - at);
        at = ends[i];
        result = put_stack(writer, stacks[i]);
      }
  }
  return close_profile(writer, at) ?: result;
}

int speedscope_write(const struct profile *profile, UNUSED const struct profile *old,
                     struct buffer *out, struct error *error) {
  CLEANUP(writer_free) struct writer writer = {.json = {out}};
  struct json_stream *json = &writer.json;
  int result = flat_profile_build(&writer.flat, profile, false) ?: join_wakers(&writer);
  if (result < 0)
    return ERROR(error, result, "out of memory");
  json_stream_open(json, NULL, '{');
  json_stream_text(json, "$schema", "https://www.speedscope.app/file-format-schema.json");
  json_stream_text(json, "exporter", "sonde@" SONDE_VERSION);
  json_stream_text(json, "name", profile_info(profile)->title);
  flat_profile_put_info(&writer.flat, json);
  put_frames(&writer);
  json_stream_open(json, "profiles", '[');
  size_t busiest = 0, most_samples = 0;
  for (size_t first = 0, end, index = 0; result == 0 && first < writer.flat.sample_count;
       first = end, index++) {
    end = flat_profile_thread_end(&writer.flat, first);
    result = put_thread(&writer, first, end);
    busiest = end - first > most_samples ? index : busiest;
    most_samples = MAX(most_samples, end - first);
  }
  for (size_t first = 0; result == 0 && first < writer.flat.wait_count;)
    result = put_waits(&writer, &first);
  json_stream_close(json, ']');
  json_stream_number(json, "activeProfileIndex", busiest);
  json_stream_close(json, '}');
  buffer_append_byte(out, '\n');
  if (result == 0 && !profile_bytes_fit(out->size))
    result = -EFBIG;
  return result < 0 ? ERROR(error, result, "the speedscope file would be too large") : 0;
}
