// What perf wrote on its standard error.
#pragma once

#include "base/macros.h"

// Limit: perf's standard error. Past it: the rest is dropped.
#define LIMIT_PERF_STANDARD_ERROR_BYTES (4 * KIB)

// Zeroed is empty. Of a long text the start is kept, where perf names the cause.
struct standard_error {
  char text[LIMIT_PERF_STANDARD_ERROR_BYTES];
  size_t size;
};

void standard_error_add(struct standard_error *errors, const char *text, size_t size);
// As one printable line, without perf's progress notes and usage text.
void standard_error_summarize(const struct standard_error *errors, char *out, size_t out_size);
// After SIGINT, perf's exit status is the same whether or not it could finish its output.
bool standard_error_admits_lost_output(const struct standard_error *errors);
