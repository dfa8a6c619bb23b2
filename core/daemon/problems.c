#include "daemon/problems.h"

#include "base/log.h"
#include <stdarg.h>
#include <stdio.h>

void problems_add(struct problems *problems, unsigned line, const char *format, ...) {
  if (++problems->count > LIMIT_CONFIG_PROBLEMS)
    return;
  char message[KIB];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  if (line)
    log_error("%s:%u: %s", problems->path, line, message);
  else
    log_error("%s", message);
}

bool problems_finish(const struct problems *problems) {
  if (problems->count > LIMIT_CONFIG_PROBLEMS)
    log_error("%s: and %u more problems", problems->path, problems->count - LIMIT_CONFIG_PROBLEMS);
  return problems->count;
}
