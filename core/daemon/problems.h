// Errors in the configuration. Each is logged at once, with its file and line, and checking
// goes on, so that one run shows them all.
#pragma once

#include "base/macros.h"

// Limit: problems shown. Past it: the rest are counted.
#define LIMIT_CONFIG_PROBLEMS 100U

struct problems {
  const char *path; // of the configuration file
  unsigned count;
};

// `line` is 0 for a problem that no line of the file is to blame for.
void problems_add(struct problems *problems, unsigned line, const char *format, ...) PRINTF_LIKE(3);
// Says how many were not shown, and returns whether there were any.
bool problems_finish(const struct problems *problems);
