// A profile stream, decoded and summed but not yet named. The agent is not trusted to be well
// formed. Zeroed is empty.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include "base/interner.h"
#include "base/table.h"
#include "proto/profile.pb.h"

#define RECORDING_ROOT UINT32_MAX
#define RECORDING_TRUNCATED_ROOT (UINT32_MAX - 1)

struct recorded_module {
  uint32_t id;
  sonde_ModuleKind kind;
  const char *path, *build_id, *problem, *boot_id;
  uint64_t size, debug_size, device, inode, modified_ns;
  uint64_t key;                             // in a recorder's history
  uint64_t lowest_address, highest_address; // of its frames
  uint64_t frame_count;
};

struct recorded_frame {
  uint64_t address;
  uint64_t module; // an index into `modules` plus one; 0 for an address in no mapping
};

struct recorded_stack {
  uint32_t caller; // a lower stack, or one of the roots
  uint32_t frame;
};

struct recorded_thread {
  uint32_t pid, tid;
  char comm[64];
  const char *cgroup; // or NULL
};

struct recorded_sample {
  uint32_t thread, stack;
  uint32_t state; // a sonde_ThreadState
  uint32_t slot;
};

struct recorded_wait {
  bool is_open;
  uint32_t state;
  uint64_t wire_stack;
};

// While a budget lowers the rate, a sample counts as all those that it stands for.
struct recorded_sum {
  uint64_t count, weight;
};

// The stream's numbers for stacks or threads, which start over at each reset, as our own.
struct renumbering {
  uint32_t *ours;
  size_t count, capacity;
};

struct recording {
  // The caller may set these.
  uint64_t from_ns, to_ns; // samples at other times are left out, unless `to_ns` is 0
  uint64_t slot_ns;        // to keep their times, from `from_ns`; doubles to keep the slots few
  int (*read_other)(void *context, uint64_t type, struct cursor payload);
  void *context;
  uint64_t time_ns; // of the last sample

  struct recorded_module *modules;
  size_t module_count, module_capacity;
  struct interner frames, stacks, threads, samples; // keyed by the structures above
  struct recorded_sum *sums;                        // one for each of `samples`
  size_t sum_capacity;
  uint64_t sample_count, weighted_count; // that came, and that those stand for
  sonde_ProfileTotals totals;            // the latest

  struct interner text;
  struct table module_numbers, module_keys;
  const char *cgroup;
  struct renumbering wire_stacks, wire_threads;
  struct recorded_wait *waits; // one for each of `wire_threads`
  size_t wait_capacity;
  uint64_t weight, extra_multiple;
  struct buffer pending;
};

void recording_free(struct recording *recording);

// Takes the stream's next bytes. Returns 0, -EPROTO or -ENOMEM; what came before a failure stays.
int recording_feed(struct recording *recording, const uint8_t *bytes, size_t size);

// Forgets the samples, and keeps what later ones may refer to.
void recording_clear_samples(struct recording *recording);
// What follows is a stream of its own, even if the last one ended within a record.
void recording_begin_stream(struct recording *recording);

// For each module, from index 1, whether a sample has a frame in it. NULL when out of memory.
bool *recording_modules_in_use(const struct recording *recording);
