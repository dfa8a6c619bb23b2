// From the functions that a client names to the sites of their probes.
#pragma once

#include "backends/probe/uprobe.h"
#include "proto/probe.pb.h"

struct sites_request {
  bool emulates_returns;
  // In place of functions: the offset of a return address, and the cookie of a probe there.
  uint64_t caller_offset, caller_cookie;
  sonde_LatencyFunctions wanted;
};

struct sites_answer {
  sonde_LatencyAdded added;
  struct probe_site sites[]; // those of entries come last
};

// For probe_file_call.
helper_procedure latency_find_sites;
