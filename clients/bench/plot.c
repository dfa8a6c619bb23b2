// Results as one SVG: for each measure of each table, a panel of bars that start at zero, with a
// whisker for the range of the rounds and a mark for the target.
#include "bench/render.h"

#include "formats/markup.h"
#include <string.h>

enum {
  MARGIN = 24,
  PANELS_ACROSS = 4,
  PANEL_WIDTH = 230,
  BAR_WIDTH = 150,
  ROW_HEIGHT = 20,
  CHARACTER_WIDTH = 7,
};

static void write_text(struct buffer *out, const char *class, int x, int y, const char *text) {
  buffer_printf(out, "<text class=\"%s\" x=\"%d\" y=\"%d\">", class, x, y);
  markup_append_text(out, text);
  buffer_append_text(out, "</text>\n");
}

struct scale {
  double lowest, highest;
  int left;
};

static struct scale scale_for(const struct bench_table *table, const struct bench_measure *measure,
                              int left) {
  struct scale scale = {0, 0, left};
  for (size_t i = 0; i < table->cell_count; i++)
    if (table->cells[i].measure == measure) {
      struct bench_summary summary = bench_cell_summary(&table->cells[i]);
      scale.lowest = MIN(scale.lowest, summary.lowest);
      scale.highest = MAX(scale.highest, MAX(summary.highest, table->cells[i].target));
    }
  return scale;
}

static double scale_x(const struct scale *scale, double value) {
  double span = scale->highest - scale->lowest;
  return scale->left + (span > 0 ? (value - scale->lowest) / span * BAR_WIDTH : 0);
}

static void write_bar(struct buffer *out, const struct bench_table *table,
                      const struct bench_cell *cell, int left, int top) {
  struct scale scale = scale_for(table, cell->measure, left);
  struct bench_summary summary = bench_cell_summary(cell);
  double zero = scale_x(&scale, 0), end = scale_x(&scale, summary.median);
  const char *class = strstr(table->rows[cell->row], "sonde") ? "ours" : "other";
  if (cell->has_target)
    class = summary.median <= cell->target ? "met" : "missed";
  buffer_printf(out, "<rect class=\"%s\" x=\"%.1f\" y=\"%d\" width=\"%.1f\" height=\"14\"/>\n",
                class, MIN(zero, end), top + 3, MAX(MAX(zero, end) - MIN(zero, end), 1.0));
  buffer_printf(out, "<path d=\"M%.1f %dH%.1f\"/>\n", scale_x(&scale, summary.lowest), top + 10,
                scale_x(&scale, summary.highest));
  if (cell->has_target)
    buffer_printf(out, "<path d=\"M%.1f %dv18\"/>\n", scale_x(&scale, cell->target), top + 1);
  double reach = MAX(MAX(summary.highest, cell->target), 0);
  write_text(out, "value", (int)scale_x(&scale, reach) + 6, top + 14,
             bench_figure(summary.median).text);
}

static void write_measure(struct buffer *out, const char *class,
                          const struct bench_measure *measure, int x, int y) {
  const char *unit = bench_unit_name(measure->unit);
  AUTO_BUFFER struct buffer label = {0};
  buffer_printf(&label, unit[0] ? "%s (%s)" : "%s%s", measure->label, unit);
  write_text(out, class, x, y, buffer_text(&label));
}

// These return the height reached.
static int write_panels(struct buffer *out, const struct bench_table *table, int left, int top) {
  for (size_t first = 0; bench_column(table, first); first += PANELS_ACROSS) {
    for (size_t row = 0; row < table->row_count; row++)
      write_text(out, "row", left - 12, top + (int)(row + 1) * ROW_HEIGHT + 14, table->rows[row]);
    const struct bench_measure *measure;
    for (int i = 0; i < PANELS_ACROSS && (measure = bench_column(table, first + (size_t)i)); i++) {
      write_measure(out, "measure", measure, left + i * PANEL_WIDTH, top + 12);
      for (size_t row = 0; row < table->row_count; row++) {
        const struct bench_cell *cell = bench_cell_at(table, row, measure);
        if (cell)
          write_bar(out, table, cell, left + i * PANEL_WIDTH, top + (int)(row + 1) * ROW_HEIGHT);
      }
    }
    top += (int)(table->row_count + 2) * ROW_HEIGHT;
  }
  return top;
}

static int write_list(struct buffer *out, const struct bench_table *table, int left, int top) {
  for (size_t row = 0; row < table->row_count; row++) {
    write_text(out, "row", left - 12, top + 14, table->rows[row]);
    for (size_t i = 0; i < table->cell_count; i++)
      if (table->cells[i].row == row) {
        write_bar(out, table, &table->cells[i], left, top);
        write_measure(out, "value", table->cells[i].measure, left + PANEL_WIDTH, top + 14);
        top += ROW_HEIGHT;
      }
  }
  return top + ROW_HEIGHT;
}

void bench_write_plot(const struct bench_results *results, struct buffer *out) {
  size_t longest = 0;
  for (const struct bench_table *table = results->first; table; table = table->next)
    for (size_t row = 0; row < table->row_count; row++)
      longest = MAX(longest, strlen(table->rows[row]));
  int left = MARGIN + (int)longest * CHARACTER_WIDTH + 12, top = MARGIN + 56;

  AUTO_BUFFER struct buffer body = {0};
  write_text(&body, "title", MARGIN, MARGIN + 6, "sonde bench");
  write_text(&body, "value", MARGIN, MARGIN + 26, results->machine);
  write_text(&body, "value", MARGIN, MARGIN + 42,
             "Bars are medians, lines span the rounds, and upright marks are targets.");
  for (const struct bench_table *table = results->first; table; table = table->next)
    if (table->cell_count) {
      write_text(&body, "title", MARGIN, top + 20, table->title);
      top = (table->is_list ? write_list : write_panels)(&body, table, left, top + 34);
    }
  int width = left + PANELS_ACROSS * PANEL_WIDTH + MARGIN;
  buffer_printf(out,
                "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
                "viewBox=\"0 0 %d %d\">\n<style>text{font:12px sans-serif;fill:#1f2328}"
                ".title{font-size:15px;font-weight:600}.measure{font-weight:600}"
                ".row{text-anchor:end}.value{fill:#59636e}path{stroke:#1f2328}"
                ".ours{fill:#e8833a}.other{fill:#a5b4c4}.met{fill:#6fbf87}.missed{fill:#e5645a}"
                "</style>\n<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n%s</svg>\n",
                width, top, width, top, buffer_text(&body));
  out->failed |= body.failed;
}
