// One look at a thread that is off its CPU, through /proc and without stopping it.
#pragma once

#include "profile/profile_stream.h"
#include "proto/request_limits.h"

// True only if the thread did not run between its two times.
struct sighting {
  uint64_t start_ns, end_ns; // 0 for no sighting
  enum {
    SIGHTING_BLOCKED,
    SIGHTING_NOT_BLOCKED,
    SIGHTING_GONE,
    SIGHTING_KERNEL_THREAD,
  } kind;
  sonde_ThreadState state;
  struct held_stack stack;
};

// Borrows everything that it points to.
struct lookout {
  struct tracker *tracker;
  struct walker *walker;
  struct profile_stream *stream;
  uint8_t stack_bytes[LIMIT_STACK_COPY_BYTES];
};

// Returns 0, or -EAGAIN to be repeated in a later turn.
int sighting_take(struct lookout *lookout, uint32_t pid, uint32_t tid, struct sighting *sighting);
