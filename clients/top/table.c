#include "top/table.h"

#include "base/text.h"
#include <inttypes.h>
#include <string.h>

enum {
  SHARES_COLUMNS = 16,
  MODULE_COLUMNS = 24,
  NAME_COLUMNS = 100,
};

static void append_fitted(struct buffer *out, const char *text, size_t columns, bool pads) {
  size_t needed = text_count_characters(text);
  const char *mark = needed > columns && columns > 3 ? "..." : "";
  size_t size = text_prefix_size(text, MIN(needed, columns) - strlen(mark));
  buffer_printf(out, "%.*s%s%*s", (int)size, text, mark,
                pads && needed < columns ? (int)(columns - needed) : 0, "");
}

void table_write_line(const struct table_layout *layout, const char *style, const char *text,
                      struct buffer *out) {
  if (layout->is_styled)
    buffer_printf(out, "\033[K\033[%sm", style);
  append_fitted(out, text, layout->columns, layout->is_styled && style[0]);
  buffer_append_text(out, layout->is_styled ? "\033[m\n" : "\n");
}

static void write_summary(const struct table_layout *layout, const struct view *view,
                          uint64_t all_lost, struct buffer *out) {
  const struct window_totals *totals = &view->totals;
  double seconds = (double)totals->duration_ns / 1e9;
  AUTO_BUFFER struct buffer line = {0};
  if (totals->duration_ns)
    buffer_printf(&line, "%" PRIu64 " samples in the last %.1f s, %.0f a second, %" PRIu64 " lost",
                  totals->samples, seconds, (double)totals->samples / seconds, totals->lost);
  else
    buffer_append_text(&line, "waiting for the first samples");
  if (all_lost > totals->lost)
    buffer_printf(&line, " (%" PRIu64 " in all)", all_lost);
  if (totals->duration_ns && !totals->samples && !totals->lost)
    buffer_append_text(&line, "; the target is idle");
  table_write_line(layout, "", buffer_text(&line), out);
}

// A screen's columns stay put from one update to the next; a printed table fits its names.
static size_t name_columns(const struct table_layout *layout, const struct view *view, size_t end) {
  size_t room = layout->columns - MIN(layout->columns, SHARES_COLUMNS + 2U);
  size_t most = MIN(room - MIN(room / 3, MODULE_COLUMNS), NAME_COLUMNS),
         longest = strlen("Function");
  for (size_t i = layout->first_row; i < end; i++)
    longest = MAX(longest, text_count_characters(view->rows[i].name));
  return layout->is_styled ? most : MIN(longest, most);
}

void table_write(const struct table_layout *layout, const struct view *view, uint64_t all_lost,
                 struct buffer *out) {
  write_summary(layout, view, all_lost, out);
  size_t end = MIN(view->count, layout->first_row + layout->row_count);
  size_t columns = name_columns(layout, view, end);
  AUTO_BUFFER struct buffer line = {0};
  buffer_append_text(&line, !layout->is_styled         ? "  Self   Total  "
                            : layout->order == BY_SELF ? " >Self   Total  "
                                                       : "  Self  >Total  ");
  append_fitted(&line, "Function", columns, true);
  buffer_append_text(&line, "  Module");
  table_write_line(layout, "7", buffer_text(&line), out);
  for (size_t i = layout->first_row; i < end; i++) {
    const struct view_row *row = &view->rows[i];
    double weight = (double)view->totals.weight;
    buffer_clear(&line);
    buffer_printf(&line, "%5.1f%%  %5.1f%%  ", 100 * (double)row->self / weight,
                  100 * (double)row->total / weight);
    append_fitted(&line, row->name, columns, row->module[0]);
    if (row->module[0])
      buffer_printf(&line, "  %s", row->module);
    table_write_line(layout, "", buffer_text(&line), out);
  }
  out->failed |= line.failed;
}
