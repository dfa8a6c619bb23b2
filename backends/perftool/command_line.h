// From a typed request to perf's arguments. Every value is joined to its option with '=', so that
// none can be read as an option or a command, and perf is always told its target, as without one
// it would take the whole machine.
#pragma once

#include "base/buffer.h"
#include "process/target.h"
#include "proto/perftool.pb.h"

// Limit: output that the agent holds. Past it: [collecting stops](perf.md#forms); a stream waits,
// or fails if perf is not yet attached.
#define LIMIT_PERF_HELD_BYTES (64 * MIB)
// Limit: the grace period asked for. Past it: refused.
#define LIMIT_PERF_GRACE_MS 30000U

// perf's descriptors. Its standard input is empty.
enum {
  PERF_FD_OUTPUT = 1,
  PERF_FD_ERRORS,
  PERF_FD_CONTROL,
  PERF_FD_ACKNOWLEDGE,
  PERF_FD_COUNT,
};

// Checks all but the target's existence. `rights` are the session's. Returns the flags of
// event_list_check, or an error.
int perf_request_check(const sonde_PerfRequest *request, uint32_t rights,
                       bool (*pmu_exists)(const char *name), struct error *error);

// Appends each argument and a NUL. `cgroup` is the target's path below its mount, if it has one.
void perf_command_line(const sonde_PerfRequest *request, const struct target *target,
                       const char *cgroup, bool may_sample_kernel, struct buffer *out);
