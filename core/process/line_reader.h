// The lines of a long /proc file, a page at a time, so that reading can give way between lines.
#pragma once

#include "base/macros.h"

struct line_reader {
  int fd;
  size_t start, end;
  bool skipping; // the rest of an overlong line
  char bytes[8 * KIB];
};

int line_reader_open(struct line_reader *reader, const char *path_format, ...) PRINTF_LIKE(2);
void line_reader_close(struct line_reader *reader);
// Returns 1 with a line that is valid until the next call, 0 at the end, or a negative errno.
// A line longer than the buffer is left out.
int line_reader_next(struct line_reader *reader, char **line);
