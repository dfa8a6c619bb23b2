// The child that takes snapshots of threads, and its messages. A message's `id` pairs a request
// with its answer.
#pragma once

#include "helper/tracer_link.h"
#include "process/usage.h"
#include "profile/sample.h"
#include "runtimes/plan.h"

#define SNAPSHOT_TRACER_NAME "sonde-tracer"

enum snapshot_way {
  // Without a stop: through /proc if the thread is blocked, and else by one sample of a perf event.
  SNAPSHOT_LOOK,
  // Fails with -ECANCELED if the thread is, or may be, in a call that a stop would change.
  SNAPSHOT_STOP,
  // A stop of a thread that was just seen running, with its usage and its code's fingerprint.
  SNAPSHOT_TICK,
};

struct snapshot_request {
  uint32_t pid, tid;
  enum snapshot_way way;
  uint32_t stack_bytes;     // the most to copy
  bool is_forced;           // a stop never fails with -ECANCELED
  bool is_last;             // no stop will follow, so a look without a runtime's frames will do
  struct runtime_plan plan; // set by snapshots_ask
};

// The stack follows it, and then what the process's runtime needed read.
struct snapshot_answer {
  // 0, or: -ESRCH if the thread is gone, -ENOEXEC if it has no user code, -EAGAIN if a look will
  // not do, -EEXIST if it has another tracer, -EBUSY in an exec, -EPERM, -ETIMEDOUT and so on.
  int result;
  sonde_ThreadState state; // THREAD_RUNNING after a stop, whatever it was doing
  bool is_native;
  bool stack_is_full;
  struct unwind_registers registers;
  uint64_t time_ns, runtime_size;
  struct thread_usage usage;
  uint64_t fingerprint; // the sum of proc_mapping_fingerprint
  uint64_t cost_ns;     // the tracer's CPU time since its last answer
};

extern const struct tracer_program snapshot_tracer;
