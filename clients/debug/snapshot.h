// Every thread's stack at one moment, for `sonde stacks`.
#pragma once

#include "debug/backtrace.h"
#include "profile/decoder.h"

// The caller zeroes it, and fills in `force_stop` and the debugger's client and symbol options.
struct process_snapshot {
  struct debugger debugger; // has the process's pid and name, its modules, and any error
  bool force_stop;
  struct backtraces traces;
  struct profile_decoder decoder; // has the names of a runtime's frames, and the agent's notices
  struct table biases;
  sonde_DebugInvocation thread; // of the next sample
};

// `pid` is any thread of the process.
int process_snapshot_take(struct process_snapshot *snapshot, uint32_t pid);
void process_snapshot_free(struct process_snapshot *snapshot);
