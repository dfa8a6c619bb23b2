// From the functions that a client names to the sites of their probes.
#pragma once

#include "backends/probe/uprobe.h"
#include "proto/probe.pb.h"

// Limit: a function's callers that get probes. Past it: its return instructions keep theirs, and
// calls that leave by an unknown jump are lost.
#define LIMIT_LATENCY_CALLERS 128U

struct sites_request {
  sonde_LatencyFunctions wanted;
  bool uses_events; // each of which takes a twentieth of a second to close
  // Or callers, whose probes get this cookie: that which has a return address at an offset, or all
  // that call an address.
  uint64_t caller_cookie, return_offset, callee_address;
};

struct sites_answer {
  sonde_LatencyAdded added;
  struct probe_site sites[]; // those of entries come last
};

// For probe_file_call.
helper_procedure latency_find_sites;
