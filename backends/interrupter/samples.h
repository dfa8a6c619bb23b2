// One sample of one thread: asked for, copied while the thread is stopped, and walked once it runs
// again.
#pragma once

#include "helper/call.h"
#include "profile/snapshot.h"

// The samples of one capture.
struct samples {
  struct snapshots snapshots;
  struct helper_waiter waiter;
  uint64_t period_ns;
  uint64_t target_cpu_ns; // the sum of the weights
};

// For a thread that is running. Whatever goes wrong is counted. -EAGAIN: repeat in a later turn.
int samples_take(struct samples *samples, struct thread *thread);
// Walks and emits those that have come. One from before `overdue_ns` waits for no helper. Returns
// 0, -EAGAIN, or -EINPROGRESS if one of them is waiting.
int samples_emit(struct samples *samples, uint64_t overdue_ns);
