#include "bench/render.h"

#include "base/text.h"
#include "formats/json_builder.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
  JSON_VERSION = 1,
  NOTE_COLUMNS = 98,
  MOST_COLUMNS = 32,
};

const char *bench_unit_name(enum bench_unit unit) {
  static const char *const names[] = {
      [BENCH_COUNT] = "",
      [BENCH_PERCENT] = "%",
      [BENCH_RATIO] = "x",
      [BENCH_PER_SECOND] = "/s",
      [BENCH_SECONDS] = "s",
      [BENCH_MILLISECONDS] = "ms",
      [BENCH_MICROSECONDS] = "us",
      [BENCH_NANOSECONDS] = "ns",
      [BENCH_BYTES] = "B",
      [BENCH_MIB] = "MiB",
      [BENCH_MIB_PER_SECOND] = "MiB/s",
  };
  return names[unit];
}

static int decimals_for(double value) {
  double size = fabs(value);
  return size >= 99.95 ? 0 : size >= 9.995 ? 1 : size >= 0.9995 ? 2 : 3;
}

static struct bench_figure figure_with(double value, int decimals) {
  char plain[28];
  snprintf(plain, sizeof plain, "%.*f", decimals, fabs(value));
  struct bench_figure figure = {0};
  char *out = figure.text;
  if (value < 0 && strpbrk(plain, "123456789"))
    *out++ = '-';
  size_t whole = strcspn(plain, ".");
  for (size_t i = 0; plain[i]; i++) {
    if (i && i < whole && (whole - i) % 3 == 0)
      *out++ = ',';
    *out++ = plain[i];
  }
  return figure;
}

static int decimals_unless_whole(double value) {
  return fabs(value - round(value)) < 1e-9 ? 0 : decimals_for(value);
}

struct bench_figure bench_figure(double value) {
  return figure_with(value, decimals_unless_whole(value));
}

// A table as texts. The first line is the heading.
struct grid {
  struct buffer texts; // each ends with a zero
  size_t columns, count;
  size_t left_aligned; // so many leading columns
};

#define GRID_ADD(grid, ...)                                                                        \
  (buffer_printf(&(grid)->texts, __VA_ARGS__), buffer_append_byte(&(grid)->texts, 0),              \
   (grid)->count++)

static void grid_add_interval(struct grid *grid, const struct bench_cell *cell, const char *unit) {
  struct bench_interval interval = bench_cell_interval(cell);
  int decimals = MIN(decimals_for(MAX(fabs(interval.estimate), interval.margin)), 2);
  const char *space = unit[0] ? " " : "";
  if (!isfinite(interval.margin))
    GRID_ADD(grid, "not resolved");
  else if (!bench_interval_is_resolved(interval, cell->measure->resolution))
    GRID_ADD(grid, "not resolved (±%s%s%s)", figure_with(interval.margin, decimals).text, space,
             unit);
  else
    GRID_ADD(grid, "%s ±%s%s%s", figure_with(interval.estimate, decimals).text,
             figure_with(interval.margin, decimals).text, space, unit);
}

static const char *verdict(const struct bench_cell *cell) {
  if (!cell->has_target)
    return "";
  struct bench_interval interval = {bench_cell_summary(cell).median};
  if (cell->difference_count)
    interval = bench_cell_interval(cell);
  return interval.estimate + interval.margin <= cell->target  ? "met"
         : interval.estimate - interval.margin > cell->target ? "MISSED"
                                                              : "not resolved";
}

static void grid_add_cell(struct grid *grid, const struct bench_cell *cell, const char *unit) {
  if (!cell) {
    GRID_ADD(grid, "-");
    return;
  }
  if (cell->difference_count) {
    grid_add_interval(grid, cell, unit);
    return;
  }
  struct bench_summary summary = bench_cell_summary(cell);
  double spread = (summary.highest - summary.lowest) / 2;
  int decimals = spread > 0 ? decimals_for(MAX(fabs(summary.median), spread))
                            : decimals_unless_whole(summary.median);
  struct bench_figure half_range = figure_with(spread, decimals);
  bool varies = strpbrk(half_range.text, "123456789");
  GRID_ADD(grid, "%s%s%s%s%s", figure_with(summary.median, decimals).text, varies ? " ±" : "",
           varies ? half_range.text : "", unit[0] ? " " : "", unit);
}

static void grid_fill_list(struct grid *grid, const struct bench_table *table) {
  static const char *const headings[] = {"", "measure", "median", "at most", ""};
  *grid = (struct grid){.columns = ARRAY_SIZE(headings), .left_aligned = 2};
  for (size_t i = 0; i < grid->columns; i++)
    GRID_ADD(grid, "%s", headings[i]);
  for (size_t row = 0; row < table->row_count; row++)
    for (size_t i = 0, shown = 0; i < table->cell_count; i++) {
      const struct bench_cell *cell = &table->cells[i];
      if (cell->row != row)
        continue;
      const char *unit = bench_unit_name(cell->measure->unit);
      GRID_ADD(grid, "%s", shown++ ? "" : table->rows[row]);
      GRID_ADD(grid, "%s", cell->measure->label);
      grid_add_cell(grid, cell, unit);
      if (cell->has_target)
        buffer_printf(&grid->texts, "%.3g%s%s", cell->target, unit[0] ? " " : "", unit);
      GRID_ADD(grid, "%s", "");
      GRID_ADD(grid, "%s", verdict(cell));
    }
}

// With `units_apart`, the units are a second line of the heading.
static void grid_fill(struct grid *grid, const struct bench_table *table, bool units_apart) {
  if (table->is_list) {
    grid_fill_list(grid, table);
    return;
  }
  const struct bench_measure *measures[MOST_COLUMNS];
  size_t count = 0;
  while (count < MOST_COLUMNS - 1 && (measures[count] = bench_column(table, count)))
    count++;
  *grid = (struct grid){.columns = count + 1, .left_aligned = 1};
  GRID_ADD(grid, "%s", "");
  for (size_t i = 0; i < count; i++) {
    const char *unit = units_apart ? "" : bench_unit_name(measures[i]->unit);
    GRID_ADD(grid, unit[0] ? "%s (%s)" : "%s%s", measures[i]->label, unit);
  }
  for (size_t i = 0; units_apart && i <= count; i++)
    GRID_ADD(grid, "%s", i ? bench_unit_name(measures[i - 1]->unit) : "");
  for (size_t row = 0; row < table->row_count; row++) {
    GRID_ADD(grid, "%s", table->rows[row]);
    for (size_t i = 0; i < count; i++)
      grid_add_cell(grid, bench_cell_at(table, row, measures[i]), "");
  }
}

static void write_aligned(const struct grid *grid, struct buffer *out) {
  int widths[MOST_COLUMNS] = {0};
  const char *text = (const char *)grid->texts.data;
  for (size_t i = 0; i < grid->count; i++, text += strlen(text) + 1)
    widths[i % grid->columns] = MAX(widths[i % grid->columns], (int)text_count_characters(text));
  text = (const char *)grid->texts.data;
  int owed = 0; // spaces are written only before more text
  for (size_t i = 0; i < grid->count; i++, text += strlen(text) + 1) {
    size_t column = i % grid->columns;
    int padding = widths[column] - (int)text_count_characters(text);
    bool is_left = column < grid->left_aligned;
    owed += 2 + (is_left ? 0 : padding);
    if (text[0]) {
      buffer_printf(out, "%*s%s", owed, "", text);
      owed = 0;
    }
    owed += is_left ? padding : 0;
    if (column == grid->columns - 1) {
      buffer_append_byte(out, '\n');
      owed = 0;
    }
  }
}

static void write_wrapped_notes(const char *notes, struct buffer *out) {
  for (size_t column = 0; *notes; notes++) {
    size_t length = strcspn(notes, " \n");
    bool wraps = column && column + length > NOTE_COLUMNS;
    buffer_printf(out, "%s%.*s", !column ? "  - " : wraps ? "\n    " : " ", (int)length, notes);
    column = (column && !wraps ? column + 1 : 4) + length;
    notes += length;
    if (*notes == '\n') {
      buffer_append_byte(out, '\n');
      column = 0;
    }
  }
}

void bench_write_text_heading(const struct bench_results *results, struct buffer *out) {
  buffer_printf(out, "sonde " SONDE_VERSION " on %s.\nMedians of %u round%s, ± half the range.\n",
                results->machine, results->rounds, results->rounds == 1 ? "" : "s");
}

void bench_write_text_table(struct bench_table *table, struct buffer *out) {
  buffer_printf(out, "\n%s\n", table->title);
  struct grid grid;
  grid_fill(&grid, table, true);
  out->failed |= grid.texts.failed;
  if (table->cell_count && !out->failed)
    write_aligned(&grid, out);
  buffer_free(&grid.texts);
  write_wrapped_notes(buffer_text(&table->notes), out);
}

void bench_write_text(const struct bench_results *results, struct buffer *out) {
  bench_write_text_heading(results, out);
  for (struct bench_table *table = results->first; table; table = table->next)
    bench_write_text_table(table, out);
}

static void markdown_append(struct buffer *out, const char *text, size_t size) {
  for (size_t i = 0; i < size; i++) {
    if (strchr("\\|<[*`", text[i]))
      buffer_append_byte(out, '\\');
    buffer_append_byte(out, (uint8_t)text[i]);
  }
}

static void write_piped(const struct grid *grid, struct buffer *out) {
  const char *text = (const char *)grid->texts.data;
  for (size_t i = 1; i <= grid->count; i++, text += strlen(text) + 1) {
    buffer_append_text(out, "| ");
    markdown_append(out, text, strlen(text));
    buffer_append_text(out, i % grid->columns ? " " : " |\n");
    for (size_t j = 0; i == grid->columns && j <= i; j++)
      buffer_append_text(out, j == i ? "|\n" : j < grid->left_aligned ? "|---" : "|--:");
  }
}

void bench_write_markdown(const struct bench_results *results, struct buffer *out) {
  bench_write_text_heading(results, out);
  for (struct bench_table *table = results->first; table; table = table->next) {
    buffer_append_text(out, "\n### ");
    markdown_append(out, table->title, strlen(table->title));
    struct grid grid;
    grid_fill(&grid, table, false);
    out->failed |= grid.texts.failed;
    buffer_append_text(out, table->cell_count ? "\n\n" : "\n");
    if (table->cell_count && !out->failed)
      write_piped(&grid, out);
    buffer_free(&grid.texts);
    buffer_append_text(out, table->notes.size ? "\n" : "");
    for (const char *note = buffer_text(&table->notes); *note; note += strcspn(note, "\n") + 1) {
      buffer_append_text(out, "- ");
      markdown_append(out, note, strcspn(note, "\n") + 1);
    }
  }
}

static void json_add_real(struct json_builder *json, json_object *parent, const char *key,
                          double value) {
  char text[32];
  snprintf(text, sizeof text, "%.9g", value);
  json_add(json, parent, key, json_object_new_double_s(value, text));
}

static void json_add_cell(struct json_builder *json, json_object *measures,
                          const struct bench_cell *cell) {
  struct bench_summary summary = bench_cell_summary(cell);
  json_object *object = json_add(json, measures, cell->measure->key, json_object_new_object());
  json_add_text(json, object, "unit", bench_unit_name(cell->measure->unit));
  json_add_real(json, object, "median", summary.median);
  json_add_real(json, object, "min", summary.lowest);
  json_add_real(json, object, "max", summary.highest);
  json_object *values = json_add(json, object, "values", json_object_new_array());
  for (size_t i = 0; i < cell->count; i++)
    json_add_real(json, values, NULL, cell->values[i]);
  if (cell->difference_count) {
    struct bench_interval interval = bench_cell_interval(cell);
    json_add_real(json, object, "estimate", interval.estimate);
    if (isfinite(interval.margin))
      json_add_real(json, object, "margin", interval.margin);
    json_add(
        json, object, "resolved",
        json_object_new_boolean(bench_interval_is_resolved(interval, cell->measure->resolution)));
  }
  if (cell->has_target) {
    json_add_real(json, object, "at_most", cell->target);
    json_add(json, object, "met", json_object_new_boolean(!strcmp(verdict(cell), "met")));
  }
}

static void json_add_table(struct json_builder *json, json_object *tables,
                           struct bench_table *table) {
  json_object *object = json_add(json, tables, NULL, json_object_new_object());
  json_add_text(json, object, "suite", table->suite);
  json_add_text(json, object, "key", table->key);
  json_add_text(json, object, "title", table->title);
  json_object *rows = json_add(json, object, "rows", json_object_new_array());
  for (size_t i = 0; i < table->row_count; i++) {
    json_object *row = json_add(json, rows, NULL, json_object_new_object());
    json_add_text(json, row, "name", table->rows[i]);
    json_object *measures = json_add(json, row, "measures", json_object_new_object());
    for (size_t j = 0; j < table->cell_count; j++)
      if (table->cells[j].row == i)
        json_add_cell(json, measures, &table->cells[j]);
  }
  json_object *notes = json_add(json, object, "notes", json_object_new_array());
  for (const char *note = buffer_text(&table->notes); *note; note += strcspn(note, "\n") + 1)
    json_add(json, notes, NULL, json_object_new_string_len(note, (int)strcspn(note, "\n")));
}

void bench_write_json(const struct bench_results *results, struct buffer *out) {
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  json_add_number(&json, json.root, "version", JSON_VERSION);
  json_add_text(&json, json.root, "sonde", SONDE_VERSION);
  json_add_text(&json, json.root, "machine", results->machine);
  json_add_number(&json, json.root, "rounds", results->rounds);
  json_object *tables = json_add(&json, json.root, "tables", json_object_new_array());
  for (struct bench_table *table = results->first; table; table = table->next)
    json_add_table(&json, tables, table);
  const char *text = json_builder_text(&json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
  out->failed |= !text;
  buffer_printf(out, "%s\n", text ? text : "");
}
