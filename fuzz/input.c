#include "fuzz/input.h"

#include "base/file.h"
#include "base/text.h"
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum {
  REPEATED_BYTES = 8,
  REPETITIONS = 128,
  LONGEST_TEXT_BYTES = 32 * KIB,
};

char *input_text(const uint8_t *data, size_t size) {
  AUTO_BUFFER struct buffer text = {0};
  for (size_t i = 0; i < size && data[i]; i++) {
    if (data[i] != 0xff || i < REPEATED_BYTES || text.size > LONGEST_TEXT_BYTES)
      buffer_append_byte(&text, data[i]);
    else
      for (unsigned count = 0; count < REPETITIONS; count++)
        buffer_append(&text, data + i - REPEATED_BYTES, REPEATED_BYTES);
  }
  char *exact = strdup(buffer_text(&text));
  if (!exact)
    abort();
  return exact;
}

int input_file(const void *data, size_t size) {
  int fd = memfd_create("input", MFD_CLOEXEC);
  if (fd < 0 || file_write_all(fd, data, size) < 0)
    abort();
  return fd;
}

struct input_path input_path(int fd) {
  struct input_path path;
  snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
  return path;
}

bool bytes_equal(const struct buffer *buffer, const void *data, size_t size) {
  return buffer->size == size && (!size || memcmp(buffer->data, data, size) == 0);
}

bool text_is_printable(const char *text) {
  AUTO_FREE char *copy = strdup(text);
  if (!copy)
    abort();
  text_make_printable(copy);
  return strcmp(copy, text) == 0;
}
