#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Whether `fd` is a terminal on which text can be drawn over.
static inline bool screen_is_at(int fd) {
  const char *kind = getenv("TERM");
  return isatty(fd) && kind && kind[0] && strcmp(kind, "dumb") != 0;
}
