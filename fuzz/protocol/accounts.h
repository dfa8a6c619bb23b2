// Checks that a profile stream accounts for every sample.
#pragma once

#include "base/buffer.h"

struct accounts {
  struct buffer pending;
  uint64_t samples, seen;
  bool is_from_perf; // so that each sample is one of the kernel's
  bool has_waits;    // which count for samples that have no record of their own
};

void accounts_take_data(struct accounts *accounts, const uint8_t *bytes, size_t size);
// For the body of the stream's end.
void accounts_close(struct accounts *accounts, const uint8_t *bytes, size_t size);
