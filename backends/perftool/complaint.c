#include "backends/perftool/complaint.h"

#include "base/text.h"
#include <stdio.h>
#include <string.h>

void complaint_add(struct complaint *complaint, const char *text, size_t size) {
  size = MIN(size, sizeof complaint->text - 1 - complaint->size);
  memcpy(complaint->text + complaint->size, text, size);
  complaint->size += size;
}

void complaint_summarize(const struct complaint *complaint, char *out, size_t out_size) {
  struct complaint copy = *complaint;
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

bool complaint_admits_lost_output(const struct complaint *complaint) {
  return strstr(complaint->text, "failed to write perf data") != NULL;
}
