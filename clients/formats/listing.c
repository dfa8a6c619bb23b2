#include "formats/listing.h"

#include "base/text.h"
#include "formats/output.h"
#include "profile/amount.h"
#include <errno.h>
#include <math.h>
#include <string.h>

enum {
  ALIGNED_NAME_COLUMNS = 60, // a longer name pushes its module to the right
  CELL_COLUMNS = 9,
  REGRESSIONS_SHOWN = 5,
};

static const char *const kind_names[] = {
    [FRAME_NATIVE] = "native",   [FRAME_KERNEL] = "kernel",       [FRAME_JIT] = "jit",
    [FRAME_RUNTIME] = "runtime", [FRAME_TRUNCATED] = "truncated", [FRAME_THREAD] = "thread",
    [FRAME_STATE] = "state",
};

static double percent(const struct ranking *ranking, enum side side,
                      const uint64_t counts[SIDE_COUNT]) {
  return 100 * ranking_share(ranking, side, counts[side]);
}

void listing_append_heading(struct buffer *out, const char *label, const struct profile *profile) {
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

static struct amount amount_text(const struct comparison *comparison, double amount,
                                 bool is_change) {
  struct amount text;
  const char *sign = !is_change || amount == 0 ? "" : amount < 0 ? "-" : "+";
  if (comparison->is_by_share)
    snprintf(text.text, sizeof text.text, "%s%.1f%s", sign, fabs(amount), is_change ? "" : "%");
  else
    snprintf(text.text, sizeof text.text, "%s%s", sign,
             amount == 0 ? "0" : amount_in(comparison->unit, fabs(amount)).text);
  return text;
}

static struct amount side_text(const struct comparison *comparison, enum side side,
                               const uint64_t weights[SIDE_COUNT]) {
  return amount_text(comparison, comparison_amount(comparison, side, weights[side]), false);
}

static void append_cell(struct buffer *out, const char *text) {
  buffer_printf(out, " %*s%s", (int)(CELL_COLUMNS - MIN(text_count_characters(text), CELL_COLUMNS)),
                "", text);
}

// Returns whether it marked the change as noise.
static bool append_change(struct buffer *out, const struct comparison *comparison,
                          const uint64_t weights[SIDE_COUNT]) {
  double change = comparison_change(comparison, weights);
  bool is_noise = change != 0 && !comparison_is_real(comparison, weights);
  append_cell(out, side_text(comparison, SIDE_OLD, weights).text);
  append_cell(out, side_text(comparison, SIDE_NEW, weights).text);
  append_cell(out, amount_text(comparison, change, true).text);
  buffer_append_byte(out, is_noise ? '~' : ' ');
  return is_noise;
}

// As a part of the old total.
static double growth_percent(const struct ranking *ranking, const uint64_t weights[SIDE_COUNT]) {
  const struct comparison *comparison = &ranking->comparison;
  double change = comparison_change(comparison, weights);
  double whole = comparison_amount(comparison, SIDE_OLD, ranking->total[SIDE_OLD]);
  return whole > 0 ? 100 * change / whole : change > 0 ? INFINITY : 0;
}

static void append_whole_change(const struct ranking *ranking, struct buffer *out) {
  const struct comparison *comparison = &ranking->comparison;
  const uint64_t *weights = ranking->total;
  double change = comparison_change(comparison, weights);
  buffer_printf(out, "%s: %s -> %s, %s", comparison->name,
                side_text(comparison, SIDE_OLD, weights).text,
                side_text(comparison, SIDE_NEW, weights).text,
                change == 0 ? "the same" : amount_text(comparison, change, true).text);
  if (change != 0 && weights[SIDE_OLD])
    buffer_printf(out, " (%+.1f%%)", growth_percent(ranking, weights));
  buffer_append_text(out, change == 0 || comparison_is_real(comparison, weights)
                              ? "\n\n"
                              : ", within sampling noise\n\n");
}

static void append_table(const struct ranking *ranking, size_t rows, struct buffer *out) {
  static const char *const headings[] = {"Old self",  "New self",  "Change",
                                         "Old total", "New total", "Change"};
  bool is_comparison = ranking->profiles[SIDE_OLD], has_modules = false, has_noise = false;
  if (!ranking->count) {
    buffer_append_text(out, !ranking->frames.count            ? "There are no samples.\n"
                            : ranking->comparison.is_by_share ? "No function's share changed.\n"
                                                              : "No function changed.\n");
    return;
  }
  size_t width = strlen("Function");
  for (size_t i = 0; i < rows; i++) {
    const struct call_frame *frame = ranking->functions[i].frame;
    width = MAX(width, strnlen(frame->name, ALIGNED_NAME_COLUMNS));
    has_modules |= *module_of(frame) != 0;
  }
  for (size_t i = 0; is_comparison && i < ARRAY_SIZE(headings); i++) {
    append_cell(out, headings[i]);
    buffer_append_text(out, i % 3 == 2 ? " " : "");
  }
  buffer_append_text(out, is_comparison ? "" : "  Self   Total");
  append_name(out, "Function", width, has_modules ? "Module" : "");
  for (size_t i = 0; i < rows; i++) {
    const struct ranked_function *row = &ranking->functions[i];
    if (is_comparison) {
      has_noise |= append_change(out, &ranking->comparison, row->self);
      has_noise |= append_change(out, &ranking->comparison, row->total);
    } else {
      buffer_printf(out, "%5.1f%%  %5.1f%%", percent(ranking, SIDE_NEW, row->self),
                    percent(ranking, SIDE_NEW, row->total));
    }
    append_name(out, row->frame->name, width, module_of(row->frame));
  }
  buffer_append_text(out, has_noise ? "\n~ within sampling noise\n" : "");
}

static void add_real(struct json_builder *json, json_object *out, const char *key,
                     const char *ending, double value) {
  char whole_key[64], text[48];
  snprintf(whole_key, sizeof whole_key, "%s%s", key, ending);
  snprintf(text, sizeof text, "%.4f", value);
  json_add(json, out, whole_key, json_object_new_double_s(value, text));
}

static void add_count(struct json_builder *json, json_object *out, const char *key,
                      const struct profile *profile, uint64_t weight) {
  if (profile_weight_scale(profile) > 1)
    add_real(json, out, key, "", (double)weight / profile_weight_scale(profile));
  else
    json_add_number(json, out, key, weight);
}

void listing_add_weight(struct json_builder *json, json_object *out, const char *key,
                        const struct profile *profile, uint64_t weight) {
  uint64_t total = profile_weight(profile, profile_sums(profile));
  add_count(json, out, key, profile, weight);
  add_real(json, out, key, "_percent", 100 * (double)weight / (double)MAX(total, 1U));
}

// A comparison has an object for each side where a single profile has that object's keys.
static json_object *side_object(struct json_builder *json, json_object *parent,
                                const struct ranking *ranking, enum side side) {
  if (!ranking->profiles[SIDE_OLD])
    return parent;
  return json_add(json, parent, side == SIDE_OLD ? "old" : "new", json_object_new_object());
}

static void add_amounts(struct json_builder *json, json_object *parent, const char *key,
                        const struct comparison *comparison, const uint64_t weights[SIDE_COUNT]) {
  json_object *out = json_add(json, parent, key, json_object_new_object());
  add_real(json, out, "old", "", comparison_amount(comparison, SIDE_OLD, weights[SIDE_OLD]));
  add_real(json, out, "new", "", comparison_amount(comparison, SIDE_NEW, weights[SIDE_NEW]));
  add_real(json, out, "change", "", comparison_change(comparison, weights));
  json_add(json, out, "significant",
           json_object_new_boolean(comparison_is_real(comparison, weights)));
}

void listing_add_function(struct json_builder *json, json_object *out,
                          const struct ranking *ranking, const struct ranked_function *row) {
  json_add_text(json, out, "name", row->frame->name);
  json_add_text(json, out, "module", row->frame->module);
  json_add_text(json, out, "kind", kind_names[row->frame->kind]);
  for (enum side side = 0; side < SIDE_COUNT && ranking->profiles[side]; side++) {
    json_object *counts = side_object(json, out, ranking, side);
    listing_add_weight(json, counts, "self", ranking->profiles[side], row->self[side]);
    listing_add_weight(json, counts, "total", ranking->profiles[side], row->total[side]);
  }
  if (!ranking->profiles[SIDE_OLD])
    return;
  add_real(json, out, "self", "_change", 100 * ranking_change(ranking, row->self));
  add_real(json, out, "total", "_change", 100 * ranking_change(ranking, row->total));
  add_amounts(json, out, "self_amount", &ranking->comparison, row->self);
  add_amounts(json, out, "total_amount", &ranking->comparison, row->total);
}

void listing_add_summary(struct json_builder *json, json_object *out,
                         const struct profile *profile) {
  const struct profile_info *info = profile_info(profile);
  json_add_text(json, out, "title", info->title);
  json_add_text(json, out, "quality", info->quality);
  json_add_text(json, out, "value", *info->event_name ? info->event_name : info->count_name);
  json_add_text(json, out, "unit", profile_weight_scale(profile) > 1 ? "count" : info->count_unit);
  add_count(json, out, "total", profile, profile_weight(profile, profile_sums(profile)));
}

void listing_append_json(struct json_builder *json, struct buffer *out) {
  const char *text = json_builder_text(json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
  out->failed |= !text;
  buffer_printf(out, "%s\n", text ? text : "");
}

static void append_json(const struct ranking *ranking, size_t rows, struct buffer *out) {
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  for (enum side side = 0; side < SIDE_COUNT && ranking->profiles[side]; side++)
    listing_add_summary(&json, side_object(&json, json.root, ranking, side),
                        ranking->profiles[side]);
  if (ranking->profiles[SIDE_OLD]) {
    json_add_text(&json, json.root, "amount_unit", ranking->comparison.unit);
    add_amounts(&json, json.root, "amount", &ranking->comparison, ranking->total);
  }
  json_object *functions = json_add(&json, json.root, "functions", json_object_new_array());
  for (size_t i = 0; i < rows; i++)
    listing_add_function(&json, json_add(&json, functions, NULL, json_object_new_object()), ranking,
                         &ranking->functions[i]);
  listing_append_json(&json, out);
}

static bool append_regression(const struct ranking *ranking, const char *what, const char *name,
                              const uint64_t weights[SIDE_COUNT], double percent_allowed,
                              struct buffer *out) {
  const struct comparison *comparison = &ranking->comparison;
  if (growth_percent(ranking, weights) <= percent_allowed ||
      !comparison_is_real(comparison, weights))
    return false;
  buffer_printf(out, "%s%.200s grew from %s to %s, by more than %g%% of the old total\n", what,
                name, side_text(comparison, SIDE_OLD, weights).text,
                side_text(comparison, SIDE_NEW, weights).text, percent_allowed);
  return true;
}

static const char *build_id_of(const struct profile *profile, const char *module) {
  for (uint32_t i = 0; i < profile_sizes(profile).mappings; i++)
    if (strcmp(basename(profile_mapping(profile, i)->path), module) == 0)
      return profile_mapping(profile, i)->build_id;
  return "";
}

// A function with no name moves in another build, and would seem to have grown from nothing.
static bool append_function_regression(const struct ranking *ranking, const char *what,
                                       const struct ranked_function *row,
                                       const uint64_t weights[SIDE_COUNT], double percent_allowed,
                                       struct buffer *out) {
  const struct call_frame *frame = row->frame;
  if (name_is_offset(frame->name) &&
      (!row->total[SIDE_OLD] || growth_percent(ranking, weights) <= percent_allowed ||
       strcmp(build_id_of(ranking->profiles[SIDE_OLD], frame->module),
              build_id_of(ranking->profiles[SIDE_NEW], frame->module)) != 0))
    return false;
  return append_regression(ranking, what, frame->name, weights, percent_allowed, out);
}

// A function that has grown by itself says more than its callers do, so those come only without
// one.
int listing_write_regressions(const struct profile *profile, const struct profile *old,
                              double percent_allowed, struct buffer *out, struct error *error) {
  AUTO_RANKING struct ranking ranking = {0};
  int result = ranking_build(&ranking, profile, old, error);
  if (result < 0)
    return result;
  bool has_grown = append_regression(&ranking, "all ", ranking.comparison.name, ranking.total,
                                     percent_allowed, out);
  size_t shown = 0;
  for (size_t i = 0; i < ranking.count && shown < REGRESSIONS_SHOWN; i++)
    shown += append_function_regression(&ranking, "", &ranking.functions[i],
                                        ranking.functions[i].self, percent_allowed, out);
  has_grown |= shown != 0;
  ranking_sort_by_total(&ranking);
  for (size_t i = 0; !has_grown && i < ranking.count && shown < REGRESSIONS_SHOWN; i++)
    shown += append_function_regression(&ranking, "with its callees, ", &ranking.functions[i],
                                        ranking.functions[i].total, percent_allowed, out);
  return has_grown || shown;
}

static void drop_mute(struct ranking *ranking) {
  size_t kept = 0;
  for (size_t i = 0; i < ranking->count; i++) {
    const struct ranked_function *row = &ranking->functions[i];
    const char *name = row->frame->name;
    if (row->self[SIDE_NEW] || !(name_starts_threads(name) || name_is_offset(name)))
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
  if (options->is_by_total)
    ranking_sort_by_total(&ranking);
  size_t rows = MIN(options->rows, ranking.count);
  if (options->as_json) {
    append_json(&ranking, rows, out);
  } else {
    if (options->has_heading) {
      if (old)
        listing_append_heading(out, "old: ", old);
      listing_append_heading(out, old ? "new: " : "", profile);
      buffer_append_byte(out, '\n');
      if (old && !ranking.comparison.is_by_share)
        append_whole_change(&ranking, out);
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
