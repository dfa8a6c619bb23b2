#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

void error_format(struct error *error, const char *format, ...) {
  int saved_errno = errno;
  struct error formatted;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(formatted.message, sizeof formatted.message, format, arguments);
  va_end(arguments);
  *error = formatted;
  errno = saved_errno;
}

bool error_is_shortage(int result) {
  return result == -ENOMEM || result == -EMFILE || result == -ENFILE;
}
