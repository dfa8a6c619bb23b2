// One capture of calls' times.
#pragma once

#include "backends/probe/files.h"
#include "backends/probe/latency/shared.h"
#include "sonde/backend.h"

struct timed_function {
  bool is_known, is_go;
  uint64_t first_armed_ns, first_suspended_ns; // its group's, when it became known
  uint64_t reported_begun, reported_total_ns;

  // Where it is, if it has just one copy.
  struct probe_file *file;
  uint64_t address;
  uint32_t copy_count, caller_count;
  // In order.
  enum {
    CALLERS_UNSOUGHT,
    CALLERS_SOUGHT,  // those in its own file
    CALLERS_WATCHED, // they have their probes; there may be others
    CALLERS_PROVEN,  // no other has been seen
    CALLERS_OPEN,    // others call it too
  } callers;
  bool is_covered;        // the callers that it has had have their probes
  uint64_t watched_begun; // when the watch began
};

struct latency {
  struct prober prober;
  struct list link, searches;
  size_t search_count;
  const struct sonde_host *host;
  struct latency_settings settings;
  uint64_t reserved_bytes;
  struct latency_counts *counts;
  struct timed_function *functions;
  struct table callers; // that have been searched for, by latency_caller_key

  bool has_told_state;
  uint64_t reported_ns;
  size_t next_function; // of a report that is under way
  bool is_final;

  // Of the stack that is being yielded.
  uint64_t return_address;
  struct unwind_piece pieces[512];
};

static inline struct latency *latency_of(struct prober *prober) {
  return CONTAINER_OF(prober, struct latency, prober);
}
