// One "sampled" profile for each thread. The format has weights and no times, so where a thread has
// no samples for a while, an empty stack fills the gap, which speedscope shows as idle.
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

static int put_stack(struct writer *writer, uint32_t stack) {
  const struct stack_node *nodes = writer->flat.tree.stacks;
  size_t depth = 0;
  for (; stack != PROFILE_NONE; stack = nodes[stack].caller) {
    if (ARRAY_RESERVE(writer->path, writer->path_capacity, depth + 1) < 0)
      return -ENOMEM;
    writer->path[depth++] = nodes[stack].location;
  }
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
  buffer_clear(&writer->weights);
  json_stream_open(json, NULL, '{');
  json_stream_text(json, "type", "sampled");
  json_stream_text(json, "name", buffer_text(&writer->name));
  json_stream_text(json, "unit", unit_of(flat));
  json_stream_number(json, "startValue", at);
  json_stream_open(json, "samples", '[');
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
  json_stream_close(json, ']');
  json_stream_open(json, "weights", '[');
  buffer_append(json->out, writer->weights.data, writer->weights.size);
  json_stream_close(json, ']');
  json_stream_number(json, "endValue", at);
  json_stream_close(json, '}');
  return writer->weights.failed || writer->name.failed ? -ENOMEM : result;
}

int speedscope_write(const struct profile *profile, UNUSED const struct profile *old,
                     struct buffer *out, struct error *error) {
  CLEANUP(writer_free) struct writer writer = {.json = {out}};
  struct json_stream *json = &writer.json;
  int result = flat_profile_build(&writer.flat, profile, false);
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
  json_stream_close(json, ']');
  json_stream_number(json, "activeProfileIndex", busiest);
  json_stream_close(json, '}');
  buffer_append_byte(out, '\n');
  if (result == 0 && !profile_bytes_fit(out->size))
    result = -EFBIG;
  return result < 0 ? ERROR(error, result, "the speedscope file would be too large") : 0;
}
