#include "formats/markup.h"

#include <string.h>

void markup_append(struct buffer *out, const char *text, size_t size) {
  size_t start = 0;
  for (size_t at = 0; at < size; at++) {
    char c = text[at];
    if (c != '<' && c != '>' && c != '&' && c != '"' && c != '\'')
      continue;
    buffer_append(out, text + start, at - start);
    buffer_printf(out, "&#%d;", c);
    start = at + 1;
  }
  buffer_append(out, text + start, size - start);
}

void markup_append_text(struct buffer *out, const char *text) {
  markup_append(out, text, strlen(text));
}
