// Checks that a profile stream accounts for every sample.
#pragma once

#include "base/buffer.h"
#include "base/table.h"

struct accounts {
  struct buffer pending;
  struct table open_waits; // by thread
  uint64_t samples, seen;
  bool counts_events; // so each sample is one of the kernel's, whereas a clock's are resampled
};

void accounts_free(struct accounts *accounts);
void accounts_take_data(struct accounts *accounts, const uint8_t *bytes, size_t size);
// For the body of the stream's end.
void accounts_close(struct accounts *accounts, const uint8_t *bytes, size_t size);
