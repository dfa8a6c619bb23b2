#include "base/log.h"

#include "base/clock.h"
#include "base/text.h"
#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// Limit: log lines a second about wrong tokens and denied calls. Past it: they are dropped and
// counted.
#define LIMIT_LOGGED_REFUSALS 200U

static enum log_level shown_level = LOG_LEVEL_INFO;
static bool never_block;
static uint64_t dropped_lines;

void log_set_level(enum log_level level) {
  shown_level = level;
}

void log_never_block(void) {
  never_block = true;
}

uint64_t log_dropped_lines(void) {
  return dropped_lines;
}

bool log_admits_refusal(void) {
  static uint64_t second, count;
  uint64_t now = clock_now_ns() / NS_PER_S;
  count = now == second ? count + 1 : 1;
  second = now;
  dropped_lines += count > LIMIT_LOGGED_REFUSALS;
  return count <= LIMIT_LOGGED_REFUSALS;
}

void log_line(enum log_level level, const char *format, ...) {
  if (level > shown_level)
    return;
  int saved_errno = errno;
  char line[2048];
  int prefix = snprintf(line, 64, "%.32s: ", program_invocation_short_name);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line + prefix, sizeof line - (size_t)prefix, format, arguments);
  va_end(arguments);
  text_make_printable(line);
  size_t length = strlen(line);
  line[length++] = '\n';

  // O_NONBLOCK would also change the descriptor for whoever shares it. A writable pipe always has
  // room for a line of this size.
  struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
  if ((never_block && poll(&output, 1, 0) != 1) || write(STDERR_FILENO, line, length) < 0)
    dropped_lines++;
  errno = saved_errno;
}
