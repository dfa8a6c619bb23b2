// What the agent keeps during a memory capture.
#pragma once

#include "backends/probe/heap/census.h"
#include "backends/probe/heap/notes.h"
#include "backends/probe/session.h"
#include "profile/pipeline.h"
#include "proto/heap.pb.h"

// A sampled block that is not known to be freed.
struct heap_block {
  struct list link; // in the order of their next inspection
  uint64_t id, address, size, born_ns;
  uint64_t resident_bytes; // as the client takes it to be
  uint64_t words[2];
  uint32_t pieces; // of a mapping; 0 for a block of an allocator
  uint8_t allocator;
  bool has_words, was_resident;
};

// What is left of a mapping.
struct heap_piece {
  uint64_t start, end;
  struct heap_block *block;
};

struct heap_touch {
  struct list link; // in the order of their next inspection
  uint64_t id, address;
  uint64_t bytes; // 0 until it has been inspected
  struct page_census census;
};

struct heap_process {
  struct list link; // in the order of their next inspection
  uint32_t pid, number;
  uint32_t tid; // of a thread that is likely to be there
  int64_t thread_count;
  bool has_lost_leader;
  struct table blocks;       // of allocators, by address
  struct heap_piece *pieces; // by address; they do not overlap
  size_t piece_count, piece_capacity;
  struct list all_blocks;
  struct table touches; // by page
  struct list all_touches;
  uint32_t allocators; // a bit for each that has been seen to allocate
  struct allocator_map glibc, jemalloc;
  uint32_t searches; // for the roots of those
  uint64_t born_ns, inspect_ns, cpu_ns, first_anonymous_bytes;
};

struct heap_window {
  uint64_t epoch; // the last that has been met
  // Its openings and closings, in turn, that the ring's records have yet to reach.
  struct heap_moment {
    uint64_t time_ns, cpu_ns;
  } changes[4];
  size_t change_count;
  bool is_open;
  sonde_HeapWindow record; // of the latest
  struct {
    uint32_t tid;
    uint64_t time_ns;
  } last_hits[64]; // by the low bits of a thread id
};

struct heap_capture {
  struct prober prober;
  uint64_t start_ns;
  int64_t clock_offset_ns; // from a program's times to ours
  struct table processes;  // by pid
  struct list all_processes;
  uint32_t process_count; // so far
  uint64_t block_count, touch_count, last_id, interval_bytes;
  struct heap_window windows[HEAP_GROUPS];
  uint64_t missed_ns[HEAP_GROUPS]; // a block from before this may have been freed unseen
  uint64_t lost_count, gap_count, cpu_ns, python_arena_count;

  struct helper_call inspection;
  uint32_t inspected_pid, inspected_number;
  uint64_t inspected_ns;  // when the last began
  uint64_t rested_ns;     // no block is inspected sooner
  bool is_measuring_only; // the process's size, and no block
  struct helper_waiter waiter;
  uint64_t waiting_since_ns; // for what a stack needs
};

static inline struct heap_capture *heap_capture_of(struct prober *prober) {
  return CONTAINER_OF(prober, struct heap_capture, prober);
}

// As records have it. Never 0.
static inline uint64_t heap_wire_time(const struct heap_capture *capture, uint64_t time_ns) {
  return time_ns > capture->start_ns ? time_ns - capture->start_ns : 1;
}

#define HEAP_SEND(capture, record, type, ...)                                                      \
  source_add_record((capture)->prober.source, sonde_HeapRecord_HEAP_RECORD_##record,               \
                    sonde_##type##_fields, &(sonde_##type){__VA_ARGS__})
