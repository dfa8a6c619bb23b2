#include "process/line_reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int line_reader_open(struct line_reader *reader, const char *path_format, ...) {
  va_list arguments;
  va_start(arguments, path_format);
  vsnprintf(reader->bytes, sizeof reader->bytes, path_format, arguments);
  va_end(arguments);
  reader->start = reader->end = 0;
  reader->skipping = false;
  reader->fd = open(reader->bytes, O_RDONLY | O_CLOEXEC);
  return reader->fd < 0 ? -errno : 0;
}

void line_reader_close(struct line_reader *reader) {
  fd_close(&reader->fd);
}

int line_reader_next(struct line_reader *reader, char **line) {
  for (;;) {
    char *start = reader->bytes + reader->start;
    size_t left = reader->end - reader->start;
    char *newline = memchr(start, '\n', left);
    if (newline) {
      *newline = 0;
      reader->start += (size_t)(newline - start) + 1;
      *line = start;
      if (!reader->skipping)
        return 1;
      reader->skipping = false;
      continue;
    }
    if (left == sizeof reader->bytes) {
      reader->skipping = true;
      left = 0;
    }
    memmove(reader->bytes, start, left);
    reader->start = 0;
    reader->end = left;
    ssize_t got = read(reader->fd, reader->bytes + left, sizeof reader->bytes - left);
    if (got <= 0)
      return got < 0 ? -errno : 0;
    reader->end += (size_t)got;
  }
}
