#include "formats/listing.h"

#include "formats/json_builder.h"
#include "formats/output.h"
#include "profile/amount.h"
#include "profile/ranking.h"
#include <errno.h>
#include <string.h>

enum {
  ALIGNED_NAME_COLUMNS = 60 // a longer name pushes its module to the right
};

static const char *const kind_names[] = {
    [FRAME_NATIVE] = "native",   [FRAME_KERNEL] = "kernel",       [FRAME_JIT] = "jit",
    [FRAME_RUNTIME] = "runtime", [FRAME_TRUNCATED] = "truncated", [FRAME_THREAD] = "thread",
    [FRAME_STATE] = "state",
};

static double percent(const struct ranking *ranking, enum side side,
                      const uint64_t counts[SIDE_COUNT]) {
  return 100 * call_tree_share(&ranking->tree, side, counts[side]);
}

static void append_heading(struct buffer *out, const char *label, const struct profile *profile) {
  const struct profile_info *info = profile_info(profile);
  buffer_printf(out, "%s%s: %s\n", label, info->title, amount_of_total(profile).text);
  if (*info->quality)
    buffer_printf(out, "%*s%s\n", (int)strlen(label), "", info->quality);
}

static const char *module_of(const struct call_frame *frame) {
  return frame->kind == FRAME_THREAD ? "(thread, no stack)" : frame->module;
}

static void append_name(struct buffer *out, const char *name, size_t width, const char *module) {
  buffer_printf(out, "  %-*s%s%s\n", *module ? (int)width : 0, name, *module ? "  " : "", module);
}

static void append_table(const struct ranking *ranking, size_t rows, struct buffer *out) {
  bool is_comparison = ranking->tree.profiles[SIDE_OLD];
  if (!ranking->count) {
    buffer_append_text(out, ranking->tree.node_count > 1 ? "No function's share changed.\n"
                                                         : "There are no samples.\n");
    return;
  }
  size_t width = strlen("Function");
  bool has_modules = false;
  for (size_t i = 0; i < rows; i++) {
    const struct call_frame *frame = ranking->functions[i].frame;
    width = MAX(width, strnlen(frame->name, ALIGNED_NAME_COLUMNS));
    has_modules |= *module_of(frame) != 0;
  }
  buffer_append_text(out, is_comparison ? "Old self New self  Change  Old total New total  Change"
                                        : "  Self   Total");
  append_name(out, "Function", width, has_modules ? "Module" : "");
  for (size_t i = 0; i < rows; i++) {
    const struct ranked_function *row = &ranking->functions[i];
    if (is_comparison)
      buffer_printf(out, "%7.1f%% %7.1f%% %+7.1f  %8.1f%% %8.1f%% %+7.1f",
                    percent(ranking, SIDE_OLD, row->self), percent(ranking, SIDE_NEW, row->self),
                    100 * ranking_change(ranking, row->self),
                    percent(ranking, SIDE_OLD, row->total), percent(ranking, SIDE_NEW, row->total),
                    100 * ranking_change(ranking, row->total));
    else
      buffer_printf(out, "%5.1f%%  %5.1f%%", percent(ranking, SIDE_NEW, row->self),
                    percent(ranking, SIDE_NEW, row->total));
    append_name(out, row->frame->name, width, module_of(row->frame));
  }
}

static void add_percent(struct json_builder *json, json_object *out, const char *key,
                        double value) {
  char text[32];
  snprintf(text, sizeof text, "%.4f", value);
  json_add(json, out, key, json_object_new_double_s(value, text));
}

// A comparison has an object for each side where a single profile has that object's keys.
static json_object *side_object(struct json_builder *json, json_object *parent,
                                const struct ranking *ranking, enum side side) {
  if (!ranking->tree.profiles[SIDE_OLD])
    return parent;
  return json_add(json, parent, side == SIDE_OLD ? "old" : "new", json_object_new_object());
}

static void add_function(struct json_builder *json, json_object *out, const struct ranking *ranking,
                         const struct ranked_function *row) {
  json_add_text(json, out, "name", row->frame->name);
  json_add_text(json, out, "module", row->frame->module);
  json_add_text(json, out, "kind", kind_names[row->frame->kind]);
  for (enum side side = 0; side < SIDE_COUNT && ranking->tree.profiles[side]; side++) {
    json_object *counts = side_object(json, out, ranking, side);
    json_add_number(json, counts, "self", row->self[side]);
    json_add_number(json, counts, "total", row->total[side]);
    add_percent(json, counts, "self_percent", percent(ranking, side, row->self));
    add_percent(json, counts, "total_percent", percent(ranking, side, row->total));
  }
  if (ranking->tree.profiles[SIDE_OLD]) {
    add_percent(json, out, "self_change", 100 * ranking_change(ranking, row->self));
    add_percent(json, out, "total_change", 100 * ranking_change(ranking, row->total));
  }
}

static void append_json(const struct ranking *ranking, size_t rows, struct buffer *out) {
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  for (enum side side = 0; side < SIDE_COUNT && ranking->tree.profiles[side]; side++) {
    const struct profile_info *info = profile_info(ranking->tree.profiles[side]);
    json_object *summary = side_object(&json, json.root, ranking, side);
    json_add_text(&json, summary, "title", info->title);
    json_add_text(&json, summary, "quality", info->quality);
    json_add_text(&json, summary, "value", *info->event_name ? info->event_name : info->count_name);
    json_add_text(&json, summary, "unit", info->count_unit);
    json_add_number(&json, summary, "total", ranking->tree.nodes[0].total[side]);
  }
  json_object *functions = json_add(&json, json.root, "functions", json_object_new_array());
  for (size_t i = 0; i < rows; i++)
    add_function(&json, json_add(&json, functions, NULL, json_object_new_object()), ranking,
                 &ranking->functions[i]);
  const char *text = json_builder_text(&json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
  out->failed |= !text;
  buffer_printf(out, "%s\n", text ? text : "");
}

static void drop_mute(struct ranking *ranking) {
  size_t kept = 0;
  for (size_t i = 0; i < ranking->count; i++) {
    const struct ranked_function *row = &ranking->functions[i];
    const char *name = row->frame->name;
    if (row->self[SIDE_NEW] || !(name_starts_threads(name) || strstr(name, "+0x")))
      ranking->functions[kept++] = *row;
  }
  ranking->count = kept;
}

int listing_write(const struct profile *profile, const struct profile *old,
                  const struct listing_options *options, struct buffer *out, struct error *error) {
  AUTO_RANKING struct ranking ranking = {0};
  int result = ranking_build(&ranking, profile, old, error);
  if (result < 0)
    return result;
  if (options->skips_mute)
    drop_mute(&ranking);
  size_t rows = MIN(options->rows, ranking.count);
  if (options->as_json) {
    append_json(&ranking, rows, out);
  } else {
    if (options->has_heading) {
      if (old)
        append_heading(out, "old: ", old);
      append_heading(out, old ? "new: " : "", profile);
      buffer_append_byte(out, '\n');
    }
    append_table(&ranking, rows, out);
  }
  return out->failed ? ERROR(error, -ENOMEM, "out of memory") : 0;
}

void profile_print_hottest(const struct profile *profile, size_t rows, FILE *out) {
  AUTO_BUFFER struct buffer table = {0};
  struct error error;
  if (listing_write(profile, NULL, &(struct listing_options){.rows = rows, .skips_mute = true},
                    &table, &error) < 0)
    fprintf(out, "Cannot list the functions: %s.\n", error.message);
  else
    fputs(buffer_text(&table), out);
}
