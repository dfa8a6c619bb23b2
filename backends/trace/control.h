// The trace helper: makes the instances, sets them up, starts and stops them, and removes them.
//
// A capture has two instances. One holds the events that were asked for and nothing else, so that
// the kernel's count of its losses is exact. The other holds the target's forks and renames, from
// which the client knows each thread's name at each moment.
#pragma once

#include "process/target.h"
#include "proto/request_limits.h"
#include "proto/trace.pb.h"

enum {
  TRACE_NAMES_BUFFER_BYTES = 256 * KIB // for each CPU
};

// A cgroup's descriptor comes with it.
struct trace_order {
  bool is_listing, is_for_stacks;
  bool may_read_memory;
  enum target_kind kind;
  bool at_exec, inherit;
  bool ids_are_threads;
  uint32_t ids[LIMIT_TARGET_IDS];
  size_t id_count;
  bool has_cpus;
  struct cpu_list cpus;
  uint64_t buffer_bytes;
  sonde_TraceSelector events[pb_arraysize(sonde_TraceRequest, events)];
  size_t event_count;
};

// Comes with the descriptor of each per-CPU buffer.
struct trace_buffer_description {
  sonde_TraceBuffer buffer;
  uint32_t page_bytes, header_bytes;
};

// Referring to this links the helper into the program.
extern const char trace_helper_name[];
// Removes the instances of a helper that was killed, which would otherwise go on recording.
extern const char trace_sweeper_name[];
