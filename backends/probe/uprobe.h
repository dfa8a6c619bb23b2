// Attaching uprobes, which waits for the kernel's grace periods, as closing them does. Nothing is
// pinned: a probe goes with its descriptor.
#pragma once

#include "helper/call.h"

enum {
  UPROBE_BY_PERF_EVENT = 0,
  UPROBE_BY_LINK = 48, // BPF_TRACE_UPROBE_MULTI, from Linux 6.6
  UPROBE_LINK_SITES = 2048,
};

struct probe_site {
  uint64_t offset; // in the file, of the start of an instruction
  uint64_t cookie; // of PROBE_COOKIE_BITS
  uint8_t group;
  bool is_return; // a return probe, which changes the stack; `offset` is the function's start
};

// With the descriptors of the program and the file. All sites have the same `is_return`.
struct uprobe_request {
  uint32_t attach_type, pid, count;
  struct probe_site sites[];
};

// The most sites of one request.
static inline size_t uprobe_batch_size(uint32_t attach_type) {
  return attach_type == UPROBE_BY_LINK ? UPROBE_LINK_SITES : HELPER_MAX_FDS;
}

// Returns the best attach type that the kernel has.
helper_procedure uprobe_detect;
// Attaches in order, for one process, and answers with the descriptors.
helper_procedure uprobe_attach;
// Closes the request's descriptors.
helper_procedure uprobe_detach;
// Takes a uprobe_request with no sites, and the program that holds. Answers with `hit_ns`.
helper_procedure uprobe_calibrate;
