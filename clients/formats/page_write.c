#include "formats/page.h"

#include "base/text.h"
#include "formats/json_builder.h"
#include "formats/markup.h"
#include "formats/page_slots.h"
#include <errno.h>
#include <string.h>

static const unsigned char page_html[] = {
#include "formats/page_html.inc"
    0};
static const unsigned char page_css[] = {
#include "formats/page_css.inc"
    0};
static const unsigned char page_js[] = {
#include "formats/page_js.inc"
    0};

// Appends values to the table last started.
struct tables {
  struct json_builder *json;
  json_object *profile, *table;
};

static void start_table(struct tables *tables, const char *name) {
  tables->table = json_add(tables->json, tables->profile, name, json_object_new_array());
}

static void put_text(struct tables *tables, const char *text) {
  json_add_text(tables->json, tables->table, NULL, text);
}

static void put_number(struct tables *tables, uint64_t number) {
  json_add_number(tables->json, tables->table, NULL, number);
}

static void put_index(struct tables *tables, uint32_t index) {
  json_add(tables->json, tables->table, NULL,
           json_object_new_int64(index == PROFILE_NONE ? -1 : (int64_t)index));
}

static void add_info(struct json_builder *json, json_object *out, const struct profile_info *info) {
  json_add_text(json, out, "title", info->title);
  json_add_text(json, out, "quality", info->quality);
  json_add_text(json, out, "host", info->host);
  json_add_text(json, out, "time_name", info->time_name);
  json_add_text(json, out, "event_name", info->event_name);
  json_add_text(json, out, "count_name", info->count_name);
  json_add_text(json, out, "count_unit", info->count_unit);
  json_add_number(json, out, "period_ns", info->period_ns);
  json_add_number(json, out, "start_unix_ns", info->start_unix_ns);
  json_add_number(json, out, "duration_ns", info->duration_ns);
}

static void add_code(struct tables *tables, const struct profile *profile) {
  struct profile_sizes sizes = profile_sizes(profile);
  start_table(tables, "mappings");
  for (uint32_t i = 0; i < sizes.mappings; i++) {
    const struct profile_mapping *mapping = profile_mapping(profile, i);
    put_text(tables, mapping->path);
    put_text(tables, mapping->build_id);
    put_number(tables, mapping->start);
    put_number(tables, mapping->limit);
    put_number(tables, mapping->offset);
    put_number(tables, mapping->code);
  }
  start_table(tables, "functions");
  for (uint32_t i = 0; i < sizes.functions; i++) {
    const struct profile_function *function = profile_function(profile, i);
    put_text(tables, function->name);
    put_text(tables, function->system_name);
    put_text(tables, function->file);
  }
  start_table(tables, "locations");
  for (uint32_t i = 0; i < sizes.locations; i++) {
    struct profile_location location = profile_location(profile, i);
    put_index(tables, location.mapping);
    put_number(tables, location.address);
    put_number(tables, location.line_count);
  }
  start_table(tables, "lines");
  for (uint32_t i = 0; i < sizes.locations; i++) {
    struct profile_location location = profile_location(profile, i);
    for (size_t line = 0; line < location.line_count; line++) {
      put_index(tables, location.lines[line].function);
      put_number(tables, location.lines[line].line);
    }
  }
}

static void add_groups(struct tables *tables, const struct profile *profile) {
  uint32_t count = profile_sizes(profile).threads;
  bool has_groups = false;
  for (uint32_t i = 0; i < count; i++) {
    const struct profile_thread *thread = profile_thread(profile, i);
    has_groups |= *thread->cgroup || *thread->container_id || *thread->unit;
  }
  if (!has_groups)
    return;
  start_table(tables, "thread_groups");
  for (uint32_t i = 0; i < count; i++) {
    const struct profile_thread *thread = profile_thread(profile, i);
    put_text(tables, thread->cgroup);
    put_text(tables, thread->container_id);
    put_text(tables, thread->unit);
  }
}

static void add_samples(struct tables *tables, const struct profile *profile,
                        const struct sample_totals *totals) {
  struct profile_sizes sizes = profile_sizes(profile);
  start_table(tables, "stacks");
  for (uint32_t i = 0; i < sizes.stacks; i++) {
    put_index(tables, profile_stack(profile, i).caller);
    put_index(tables, profile_stack(profile, i).location);
  }
  start_table(tables, "threads");
  for (uint32_t i = 0; i < sizes.threads; i++) {
    const struct profile_thread *thread = profile_thread(profile, i);
    put_text(tables, thread->comm);
    put_number(tables, thread->pid);
    put_number(tables, thread->tid);
  }
  start_table(tables, "samples");
  for (uint32_t i = 0; i < totals->count; i++) {
    const struct profile_sample *sample = &totals->rows[i];
    put_index(tables, sample->thread);
    put_index(tables, sample->stack);
    put_text(tables, sample->state);
    put_number(tables, sample->count);
    put_number(tables, sample->time_ns);
    put_number(tables, sample->events);
  }
}

static void add_slots(struct tables *tables, const struct profile *profile,
                      const struct sample_totals *totals) {
  AUTO_BUFFER struct buffer cells = {0};
  uint64_t slot_ns = page_slots_encode(profile, totals, &cells);
  json_add_number(tables->json, tables->profile, "slot_ns", slot_ns);
  json_add_text(tables->json, tables->profile, "slots", buffer_text(&cells));
  tables->json->failed |= cells.failed;
}

static void add_profile(struct json_builder *json, const char *key, const struct profile *profile,
                        bool keeps_times) {
  struct tables tables = {json, json_add(json, json->root, key, json_object_new_object())};
  add_info(json, tables.profile, profile_info(profile));
  add_code(&tables, profile);
  add_groups(&tables, profile);
  AUTO_SAMPLE_TOTALS struct sample_totals totals = {0};
  if (sample_totals_build(&totals, profile) < 0) {
    json->failed = true;
    return;
  }
  add_samples(&tables, profile, &totals);
  if (keeps_times && profile_info(profile)->slot_ns)
    add_slots(&tables, profile, &totals);
}

// With no '<' in it, nothing in the JSON can end its script element.
static void append_data(struct buffer *out, const char *json) {
  for (const char *stop; (stop = strchr(json, '<')); json = stop + 1) {
    buffer_append(out, json, (size_t)(stop - json));
    buffer_append_text(out, "\\u003c");
  }
  buffer_append_text(out, json);
}

int page_write(const struct profile *profile, const struct profile *old, struct buffer *out,
               struct error *error) {
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  json_add_number(&json, json.root, "version", PAGE_DATA_VERSION);
  add_profile(&json, "profile", profile, !old);
  if (old)
    add_profile(&json, "old", old, false);
  const char *data = json_builder_text(&json, JSON_C_TO_STRING_PLAIN);
  if (!data)
    return ERROR(error, -ENOMEM, "out of memory");

  const char *rest = (const char *)page_html;
  for (const char *slot; (slot = strstr(rest, "{{")); rest = strstr(slot, "}}") + 2) {
    buffer_append(out, rest, (size_t)(slot - rest));
    if (text_starts_with(slot, "{{title}}"))
      markup_append_text(out, profile_info(profile)->title);
    else if (text_starts_with(slot, "{{style}}"))
      buffer_append_text(out, (const char *)page_css);
    else if (text_starts_with(slot, "{{script}}"))
      buffer_append_text(out, (const char *)page_js);
    else
      append_data(out, data);
  }
  buffer_append_text(out, rest);
  return 0;
}
