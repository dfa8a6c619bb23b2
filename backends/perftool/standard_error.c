#include "backends/perftool/standard_error.h"

#include "base/text.h"
#include <stdio.h>
#include <string.h>

void standard_error_add(struct standard_error *errors, const char *text, size_t size) {
  size = MIN(size, sizeof errors->text - 1 - errors->size);
  memcpy(errors->text + errors->size, text, size);
  errors->size += size;
}

void standard_error_summarize(const struct standard_error *errors, char *out, size_t out_size) {
  struct standard_error copy = *errors;
  size_t length = 0;
  out[0] = 0;
  for (char *lines = copy.text, *line; (line = strsep(&lines, "\n"));) {
    line = text_trim(line);
    if (text_starts_with(line, "Usage:"))
      break;
    if (text_starts_with(line, "[ perf record:") || strcmp(line, "Error:") == 0)
      continue;
    for (const char *word; length < out_size && (word = strsep(&line, " \t"));)
      if (word[0])
        length +=
            (size_t)snprintf(out + length, out_size - length, "%s%s", length ? " " : "", word);
  }
  if (length >= out_size)
    text_copy(out + out_size - sizeof "...", sizeof "...", "...");
  text_make_printable(out);
}

bool standard_error_admits_lost_output(const struct standard_error *errors) {
  return strstr(errors->text, "failed to write perf data") != NULL;
}
