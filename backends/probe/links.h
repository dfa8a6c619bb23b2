// The probes of one group in one file of one process, kept in step with the group's state. The
// kernel puts a probe only into the process that it is attached for.
#pragma once

#include "backends/probe/session.h"

// Limit: files of processes that have probes, for each group. Past it: no probes there, counted as
// `probes_refused`.
#define LIMIT_PROBE_LINKS (16 * KIB)

struct probe_process {
  uint32_t pid, tid; // any thread of it
  uint32_t serial;
  uint64_t met_settled_count; // the prober's. Once that has grown, it has had its first probes.
  uint64_t cpu_ns, delay_ns;
  bool is_unscanned, may_have_exited;
  bool is_held;       // when it loads a library
  struct table files; // by module id
};

// Makes sure that there is a link for each group of each file of the process.
void probe_links_add(struct prober *prober, const struct probe_process *process);
// The process is gone.
void probe_links_drop(struct prober *prober, const struct probe_process *process);
// Starts what attaching and detaching is due, and counts the unsettled links.
void probe_links_follow(struct prober *prober);
