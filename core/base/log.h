// Lines on standard error, prefixed with the program's name. Control characters are replaced, so
// text from a target or a peer cannot forge a line or drive the terminal.
#pragma once

#include "base/macros.h"

enum log_level {
  LOG_LEVEL_ERROR,
  LOG_LEVEL_INFO,
  LOG_LEVEL_AUDIT, // privileged calls
  LOG_LEVEL_DEBUG,
};

void log_set_level(enum log_level level);
// From now on, a line that standard error cannot take at once is dropped and counted.
void log_never_block(void);
uint64_t log_dropped_lines(void);
// Whether a refusal of a peer may be logged now. One who has no rights must not flood the log.
bool log_admits_refusal(void);
void log_line(enum log_level level, const char *format, ...) PRINTF_LIKE(2);

#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_line(LOG_LEVEL_DEBUG, __VA_ARGS__)
