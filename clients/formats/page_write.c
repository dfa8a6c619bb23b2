#include "formats/page.h"

#include "base/text.h"
#include "formats/json_stream.h"
#include "formats/markup.h"
#include "formats/page_held.h"
#include "formats/page_slots.h"
#include "formats/page_waits.h"
#include "viewer/viewer.h"
#include <errno.h>
#include <string.h>

static void put_text(struct json_stream *json, const char *text) {
  json_stream_text(json, NULL, text);
}

static void put_number(struct json_stream *json, uint64_t number) {
  json_stream_number(json, NULL, number);
}

static void add_info(struct json_stream *json, const struct profile_info *info) {
  json_stream_text(json, "title", info->title);
  json_stream_text(json, "quality", info->quality);
  json_stream_text(json, "host", info->host);
  json_stream_text(json, "time_name", info->time_name);
  json_stream_text(json, "event_name", info->event_name);
  json_stream_text(json, "count_name", info->count_name);
  json_stream_text(json, "count_unit", info->count_unit);
  json_stream_number(json, "period_ns", info->period_ns);
  json_stream_number(json, "start_unix_ns", info->start_unix_ns);
  json_stream_number(json, "duration_ns", info->duration_ns);
  if (info->lacks_threads)
    json_stream_raw(json, "lacks_threads", "true");
  if (info->compares_shares)
    json_stream_raw(json, "compares_shares", "true");
}

static void add_code(struct json_stream *json, const struct profile *profile) {
  struct profile_sizes sizes = profile_sizes(profile);
  json_stream_open(json, "mappings", '[');
  for (uint32_t i = 0; i < sizes.mappings; i++) {
    const struct profile_mapping *mapping = profile_mapping(profile, i);
    put_text(json, mapping->path);
    put_text(json, mapping->build_id);
    put_number(json, mapping->start);
    put_number(json, mapping->limit);
    put_number(json, mapping->offset);
    put_number(json, mapping->code);
  }
  json_stream_close(json, ']');
  json_stream_open(json, "functions", '[');
  for (uint32_t i = 0; i < sizes.functions; i++) {
    const struct profile_function *function = profile_function(profile, i);
    put_text(json, function->name);
    put_text(json, function->system_name);
    put_text(json, function->file);
  }
  json_stream_close(json, ']');
  json_stream_open(json, "locations", '[');
  for (uint32_t i = 0; i < sizes.locations; i++) {
    struct profile_location location = profile_location(profile, i);
    json_stream_index(json, location.mapping);
    put_number(json, location.address);
    put_number(json, location.line_count);
  }
  json_stream_close(json, ']');
  json_stream_open(json, "lines", '[');
  for (uint32_t i = 0; i < sizes.locations; i++) {
    struct profile_location location = profile_location(profile, i);
    for (size_t line = 0; line < location.line_count; line++) {
      json_stream_index(json, location.lines[line].function);
      put_number(json, location.lines[line].line);
    }
  }
  json_stream_close(json, ']');
}

static void add_threads(struct json_stream *json, const struct profile *profile) {
  uint32_t count = profile_sizes(profile).threads;
  bool has_groups = false;
  json_stream_open(json, "threads", '[');
  for (uint32_t i = 0; i < count; i++) {
    const struct profile_thread *thread = profile_thread(profile, i);
    put_text(json, thread->comm);
    put_number(json, thread->pid);
    put_number(json, thread->tid);
    has_groups |= *thread->cgroup || *thread->container_id || *thread->unit;
  }
  json_stream_close(json, ']');
  if (!has_groups)
    return;
  json_stream_open(json, "thread_groups", '[');
  for (uint32_t i = 0; i < count; i++) {
    const struct profile_thread *thread = profile_thread(profile, i);
    put_text(json, thread->cgroup);
    put_text(json, thread->container_id);
    put_text(json, thread->unit);
  }
  json_stream_close(json, ']');
}

static void add_samples(struct json_stream *json, const struct profile *profile,
                        const struct sample_totals *totals) {
  json_stream_open(json, "stacks", '[');
  for (uint32_t i = 0, count = profile_sizes(profile).stacks; i < count; i++) {
    json_stream_index(json, profile_stack(profile, i).caller);
    json_stream_index(json, profile_stack(profile, i).location);
  }
  json_stream_close(json, ']');
  json_stream_open(json, "samples", '[');
  for (uint32_t i = 0; i < totals->count; i++) {
    const struct profile_sample *row = &totals->rows[i];
    json_stream_index(json, row->thread);
    json_stream_index(json, row->stack);
    put_text(json, row->state);
    put_number(json, row->count);
    put_number(json, row->time_ns);
    put_number(json, row->events);
  }
  json_stream_close(json, ']');
}

// PROFILE_NONE counts as -1, by wrapping.
static void pack_samples(struct json_stream *json, const struct profile *profile,
                         const struct sample_totals *totals) {
  uint32_t stack_count = profile_sizes(profile).stacks;
  json_stream_number(json, "stack_rows", stack_count);
  json_stream_raw(json, "stacks", "\"");
  for (uint32_t i = 0; i < stack_count; i++) {
    page_put_digits(json->out, i - profile_stack(profile, i).caller);
    page_put_digits(json->out, profile_stack(profile, i).location);
  }
  buffer_append_byte(json->out, '"');

  CLEANUP(interner_free) struct interner states = {0};
  struct page_rates rates = {0};
  json_stream_number(json, "sample_rows", totals->count);
  json_stream_raw(json, "samples", "\"");
  for (uint32_t i = 0, last_stack = 0, state = 0; i < totals->count; i++) {
    const struct profile_sample *row = &totals->rows[i];
    int64_t step = (int32_t)(row->stack - last_stack);
    last_stack = row->stack;
    if (!i || row->state != row[-1].state)
      json->out->failed |= interner_add(&states, row->state, strlen(row->state), &state) < 0;
    page_put_digits(json->out, row->thread);
    page_put_digits(json->out, (uint64_t)(step < 0 ? -2 * step - 1 : 2 * step));
    page_put_values(json->out, state, row, &rates);
  }
  buffer_append_byte(json->out, '"');
  json_stream_open(json, "states", '[');
  for (uint32_t i = 0; i < states.count; i++)
    put_text(json, interner_key(&states, i));
  json_stream_close(json, ']');
}

static void add_profile(struct json_stream *json, const char *key, const struct profile *profile,
                        bool is_packed, bool keeps_times) {
  AUTO_SAMPLE_TOTALS struct sample_totals totals = {0};
  if (sample_totals_build(&totals, profile) < 0) {
    json->out->failed = true;
    return;
  }
  json_stream_open(json, key, '{');
  add_info(json, profile_info(profile));
  add_code(json, profile);
  add_threads(json, profile);
  (is_packed ? pack_samples : add_samples)(json, profile, &totals);
  if (keeps_times && profile_info(profile)->slot_ns) {
    json_stream_raw(json, "slots", "\"");
    uint64_t slot_ns = page_slots_encode(profile, &totals, json->out);
    buffer_append_byte(json->out, '"');
    json_stream_number(json, "slot_ns", slot_ns);
    page_held_write(json, profile, &totals, slot_ns);
    if (profile_info(profile)->longer_than_ns)
      page_waits_write(json, profile, &totals);
  }
  json_stream_close(json, '}');
}

static bool is_large(const struct profile *profile) {
  return profile &&
         MAX(profile_sizes(profile).stacks, profile_sizes(profile).samples) > LIMIT_PAGE_PLAIN_ROWS;
}

static void append_data(const struct profile *profile, const struct profile *old,
                        struct buffer *out) {
  bool is_packed = is_large(profile) || is_large(old);
  struct json_stream json = {out};
  json_stream_open(&json, NULL, '{');
  json_stream_number(&json, "version", is_packed ? PAGE_PACKED_VERSION : PAGE_PLAIN_VERSION);
  add_profile(&json, "profile", profile, is_packed, !old);
  if (old)
    add_profile(&json, "old", old, is_packed, false);
  json_stream_close(&json, '}');
}

int page_write(const struct profile *profile, const struct profile *old, struct buffer *out,
               struct error *error) {
  const char *rest = viewer_html;
  for (const char *slot; (slot = strstr(rest, "{{")); rest = strstr(slot, "}}") + 2) {
    buffer_append(out, rest, (size_t)(slot - rest));
    if (text_starts_with(slot, "{{title}}"))
      markup_append_text(out, profile_info(profile)->title);
    else if (text_starts_with(slot, "{{style}}"))
      buffer_append_text(out, viewer_style);
    else if (text_starts_with(slot, "{{script}}"))
      buffer_append_text(out, viewer_script);
    else
      append_data(profile, old, out);
  }
  buffer_append_text(out, rest);
  if (out->failed)
    return ERROR(error, -ENOMEM, "out of memory");
  return profile_bytes_fit(out->size) ? 0
                                      : ERROR(error, -EFBIG, "the page would be too large to read");
}
