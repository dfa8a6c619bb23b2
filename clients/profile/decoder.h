// A profile stream's records as samples, one by one. It keeps only what later records can refer
// to. The agent is not trusted to be well formed. Zeroed, with `take` set, is ready.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include "base/interner.h"
#include "base/table.h"
#include "profile/sample_table.h"

// The stacks that have no frame: a thread's root, and the stand-in for missing callers.
#define DECODED_ROOT UINT32_MAX
#define DECODED_TRUNCATED_ROOT (UINT32_MAX - 1)

struct recorded_module {
  uint32_t id;
  sonde_ModuleKind kind;
  const char *path, *build_id, *problem, *boot_id;
  uint64_t size, debug_size, device, inode, modified_ns;
  uint64_t key;                             // in a recorder's history
  uint64_t lowest_address, highest_address; // of its frames
  uint64_t frame_count;
  uint64_t perf_map_size, first_perf_map_size; // as the agent has seen it; 0 if it has not
};

// In a runtime's module, an address is an index into `functions`, shifted by this, plus a line.
#define RUNTIME_LINE_BITS 24

// Used as a key, so it has no padding.
struct recorded_frame {
  uint64_t address;
  uint64_t module;        // an index into `modules` plus one; 0 for an address in no mapping
  uint64_t perf_map_size; // in an aggregate: its module's, at the time of the sample
};

// Likewise.
struct recorded_thread {
  uint32_t pid, tid;
  char comm[64];
  const char *cgroup; // or NULL
};

// Likewise.
struct recorded_function {
  const char *name, *file;
};

struct decoded_stack {
  struct recorded_frame frame;
  uint32_t caller; // a lower stack, or one of the roots
};

struct decoded_thread {
  struct recorded_thread identity;
  uint64_t time_ns; // up to which its samples account for it; 0 before the first
  bool is_waiting;
  uint32_t wait_stack;
  sonde_ThreadState wait_state;
};

struct decoded_sample {
  uint32_t thread, stack; // in the decoder's tables, until its epoch changes
  sonde_ThreadState state;
  uint64_t time_ns; // since the capture's start; in a recorder's segment, Unix time
  // So many samples of that weight. In a span they follow one another. Otherwise one was taken, and
  // stands for the others while a budget lowers the rate.
  uint64_t count, weight;
  bool is_span;
};

struct profile_decoder {
  int (*take)(void *context, const struct decoded_sample *sample);
  void *context;
  // May be NULL. Gets the records of other types.
  int (*read_other)(void *other_context, uint64_t type, struct cursor payload);
  void *other_context;
  bool is_history; // its streams are a recorder's segments
  // May be NULL. Its start is on the clock of a sample's time. Its stacks are as a sample's.
  int (*take_wait)(void *context, struct profile_wait wait);

  struct recorded_module *modules;
  struct decoded_stack *stacks;
  struct decoded_thread *threads;
  size_t module_count, stack_count, thread_count;
  uint32_t epoch;             // changes when the numbers of stacks and threads start over
  uint32_t perf_map_epoch;    // changes with any module's `perf_map_size`
  uint64_t time_ns;           // that the next sample's is counted from
  sonde_ProfileTotals totals; // the latest
  struct interner functions;  // of struct recorded_function
  struct interner notices;    // the agent's sentences for the user
  struct interner text;       // what the modules, threads and functions point to

  size_t module_capacity, stack_capacity, thread_capacity;
  struct table module_numbers, module_keys, function_numbers;
  const char *cgroup;
  uint64_t weight, extra_multiple, latest_ns;
  struct buffer pending;
};

void profile_decoder_free(struct profile_decoder *decoder);

// Takes the stream's next bytes. Returns 0, -EPROTO, -ENOMEM or the failure of `take`.
int profile_decoder_feed(struct profile_decoder *decoder, const uint8_t *bytes, size_t size);
// What follows is a stream of its own, even if the last one ended within a record. Modules stay.
void profile_decoder_begin_stream(struct profile_decoder *decoder);
