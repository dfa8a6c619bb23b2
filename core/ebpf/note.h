// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What a probe's program sends to the agent through the sampling program. Needs no C library.
#pragma once

#include <stdint.h>

// Limit: threads that are sending from a probe at one instant. Past it: the sample is lost, and
// counted.
#define LIMIT_PROBE_SENDING_THREADS 4096U

enum {
  PROBE_WITH_STACK = 1,
  PROBE_IS_URGENT = 2, // wakes the agent; only without a stack
  // The first touch of a page, at the address in its first word, and for so many pages as its
  // weight. With none, it only says that a page that was sent before had been given back.
  PROBE_IS_FAULT = 4,
};

// In place of an attach type: no probe's program comes first, and each event gets a stack.
#define PROBE_BY_TRACEPOINT UINT32_MAX

struct probe_note {
  uint64_t weight;
  uint64_t words[4];
  uint32_t flags;
  uint32_t paused; // the sampling program's: 1 + the workspace that a runtime's program is filling
};

#ifdef __bpf__
// By bpf_get_current_pid_tgid. A probe's program can be preempted, so nothing is kept by CPU.
struct probe_notes {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint64_t));
  __uint(value_size, sizeof(struct probe_note));
};
#endif
