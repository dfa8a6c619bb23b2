// The system calls that a stop makes return early with part of their work done, where they would
// have done it all: a blocking write, a receive with MSG_WAITALL, a long read of random bytes or
// zeros, a splice or copy between files, a batch of messages, and a wait for several events. A call
// that may be short anyway, such as a read from a pipe, is none of these.
#pragma once

#include "process/system_call.h"

struct transfer {
  struct system_call call; // its result is what has been done so far
  uint64_t total, vector, vector_count;
  struct system_call part; // the call for the rest, lacking its place and size
};

// Whether `call`, as call_peek gave it, is such a call and has more to do.
bool transfer_find(uint32_t pid, uint32_t tid, const struct user_regs_struct *registers,
                   const struct system_call *call, struct transfer *transfer);
// The call that does the next part. False if there is none.
bool transfer_next(uint32_t tid, const struct transfer *transfer, struct system_call *part);
// Takes in that call's result. Returns whether to go on.
bool transfer_advance(struct transfer *transfer, int64_t result);

// Whether it is an io_uring_enter that has submitted all that it had to, and was to wait.
bool transfer_is_ring_wait(const struct system_call *call);

enum transfer_outlook {
  TRANSFER_NONE, // a stop cannot leave the call partly done
  TRANSFER_CONTINUED,
  TRANSFER_AT_RISK,
};

// What would come of a stop of a thread that is blocked in `call`.
enum transfer_outlook transfer_foresee(uint32_t pid, uint32_t tid, const struct system_call *call);
