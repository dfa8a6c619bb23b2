// What perf wrote on its standard error.
#pragma once

#include "base/macros.h"

// Limit: perf's standard error. Past it: the rest is dropped.
#define LIMIT_PERF_COMPLAINT_BYTES (4 * KIB)

// Zeroed is empty. Of a long text the start is kept, where perf names the cause.
struct complaint {
  char text[LIMIT_PERF_COMPLAINT_BYTES];
  size_t size;
};

void complaint_add(struct complaint *complaint, const char *text, size_t size);
// As one printable line, without perf's progress notes and usage text.
void complaint_summarize(const struct complaint *complaint, char *out, size_t out_size);
// After SIGINT, perf's exit status is the same whether or not it could finish its output.
bool complaint_admits_lost_output(const struct complaint *complaint);
