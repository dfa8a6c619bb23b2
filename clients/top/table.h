// A view as lines of text.
#pragma once

#include "top/window.h"

struct table_layout {
  size_t first_row, row_count, columns;
  bool is_styled; // for a terminal: with emphasis, and lines that erase what was there
  enum view_order order;
};

// Appends `text` as one line, cut to the layout's width. `style` is an SGR parameter, or "".
void table_write_line(const struct table_layout *layout, const char *style, const char *text,
                      struct buffer *out);
// The summary, the heading and the rows.
void table_write(const struct table_layout *layout, const struct view *view, uint64_t all_lost,
                 struct buffer *out);
