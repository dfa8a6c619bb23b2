// What the agent has seen of a target's heaps, as proto/heap.proto gives it. Nothing is weighed
// here, since a block's weight depends on what comes after it. The agent is not trusted to be well
// formed. Zeroed is empty.
#pragma once

#include "profile/recording.h"
#include "proto/heap.pb.h"

#define HEAP_NEVER UINT64_MAX

enum {
  HEAP_SMALL_BLOCK_BYTES = 4096 // as in HeapResident
};

struct heap_block {
  uint32_t thread, stack; // in the recording's aggregate
  uint32_t process, overhead_bytes;
  uint32_t window; // an index among those of its calls; PROFILE_NONE if it is in none
  sonde_HeapCalls calls;
  sonde_HeapEvidence evidence; // of its free
  bool is_part;                // of a mapping, and no object of its own
  double multiple;             // how many it stands for in its window, by sampling
  uint64_t id, size, born_ns, freed_ns;
  uint64_t address, first_size; // before any part of it was unmapped
  uint64_t probe_ns;            // its place in its window
  uint64_t resident_bytes;      // with the allocator's overhead
};

// A page that a fault brought in, and that is not known to be gone. The rest is as in HeapPage.
struct heap_touch {
  uint32_t thread, stack, process;
  uint32_t block_bytes;
  double pages; // that it stands for
  uint64_t id, address, time_ns, bytes;
  sonde_HeapContent content;
  bool is_inspected, is_free;
};

static inline double heap_touch_bytes(const struct heap_touch *touch) {
  return touch->pages * (double)touch->bytes;
}

struct heap_usage {
  uint64_t time_ns;
  double anonymous_bytes;
  // The part of that in blocks that were seen and are not known to be freed.
  double followed_bytes, mapped_bytes;
};

struct heap_process {
  uint64_t born_ns, ended_ns;
  bool is_new_program, has_execed, has_hidden_heap;
  struct heap_usage *usages; // in order
  size_t usage_count, usage_capacity;
  double most_anonymous_bytes, most_writable_bytes;
  double resident_bytes[_sonde_HeapCalls_ARRAYSIZE]; // of its blocks, now
};

struct heap_windows {
  sonde_HeapWindow *all; // in order; the last may be open
  size_t count, capacity;
};

struct heap_observations {
  struct heap_block *blocks;
  struct heap_touch *touches; // in no order
  struct heap_process *processes;
  size_t block_count, touch_count, process_count;
  struct heap_windows windows[_sonde_HeapCalls_ARRAYSIZE];
  uint64_t latest_ns;
  // The least time that passed between close hits in any window, over their cost; 0 if unknown.
  double least_pace;

  struct recording *recording;
  size_t block_capacity, touch_capacity, process_capacity, usage_count;
  struct table unfreed, touched; // by id, an index plus one
  struct heap_block sample;      // waits for its BLOCK or TOUCH record, unless its multiple is 0
  double thinning_bytes;
  uint64_t random;
};

void heap_observations_free(struct heap_observations *seen);
// As recording_feed, but the recording's aggregate gets only stacks and threads, and no rows.
int heap_observations_feed(struct heap_observations *seen, struct recording *recording,
                           const uint8_t *bytes, size_t size);
