// One sample of one thread: asked for, copied while the thread is stopped, and unwound once it
// runs again.
#pragma once

#include "backends/interrupter/tracee.h"
#include "profile/profile_stream.h"

// The samples of one capture. The caller fills in the first part, and owns what that points to.
struct snapshots {
  struct tracker *tracker;
  struct walker *walker;
  struct profile_stream *stream;
  void (*arrived)(void *context); // there is one to unwind, or one fewer to wait for
  void *context;
  uint64_t period_ns;

  struct list copied;
  size_t count;           // awaited or copied
  uint64_t target_cpu_ns; // the sum of the weights
  uint64_t cost_ns;       // the agent's CPU time in stops; for the caller to take
};

// What a thread's samples share, as its `backend_data`.
struct sampled_thread {
  struct tracee_usage usage; // at its last stop
  uint64_t load_ns;          // when an unknown address last made us read its mappings
  bool is_awaited;
};

void snapshots_init(struct snapshots *snapshots);
// For a thread that is running. Whatever goes wrong is counted. -EAGAIN: repeat in a later turn.
int snapshots_take(struct snapshots *snapshots, struct thread *thread);
// Does a step of unwinding. False when there is nothing to unwind.
bool snapshots_unwind_next(struct snapshots *snapshots);
