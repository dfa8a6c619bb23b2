// Reads of a target's memory, which wait for its memory lock and for the pages of its files.
#pragma once

#include "base/cursor.h"
#include "helper/call.h"

struct memory_range {
  uint64_t address, size;
};

enum {
  MEMORY_MAX_RANGES = 1024
};

// Limit: one batch of reads of a target's memory. Past it: refused.
#define LIMIT_MEMORY_BATCH_BYTES (4 * MIB)

// Reads the ranges in a helper, through the thread `tid` of process `pid`. Otherwise it is
// helper_call_start. The handler's result is 0, or why nothing could be read: -ESRCH, -EPERM...
int memory_read_start(struct helper_call *call, uint32_t pid, uint32_t tid,
                      const struct memory_range *ranges, size_t count, helper_handler *handler);
// Takes the bytes of the next range from a cursor over the answer. They end early at the first
// page that could not be read.
struct cursor memory_answer_next(struct cursor *answer);

// The same read for a procedure, which may block. Returns how many bytes it got, or a negative
// errno other than -EFAULT.
ssize_t memory_read_blocking(uint32_t tid, uint64_t address, void *out, size_t size);
