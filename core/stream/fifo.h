// A byte queue in blocks. However long it is, no call moves more than it is given, and most memory
// is returned as the queue drains. Zeroed is empty.
#pragma once

#include "base/macros.h"

struct fifo {
  struct fifo_block *first, *last, *spare;
  size_t size, spare_count;
  bool failed; // an allocation did; nothing is appended after that
};

void fifo_free(struct fifo *fifo);
void fifo_append(struct fifo *fifo, const void *data, size_t size);
// The oldest bytes that are next to each other. The queue must not be empty.
const uint8_t *fifo_peek(const struct fifo *fifo, size_t *size);
// Drops up to as many bytes as fifo_peek gave.
void fifo_consume(struct fifo *fifo, size_t size);
