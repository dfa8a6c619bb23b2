// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the program that times calls and the agent share. Needs no C library.
#pragma once

#include "backends/probe/programs/control.h"
#include "proto/latency_buckets.h"

// Limit: calls that have begun and not returned. Past it: the oldest are counted as lost.
#define LIMIT_LATENCY_OPEN_CALLS 16384U

// A cookie has a function's number, these, and the fields of a nearby_site.
enum {
  SITE_NUMBER_MASK = 0xffff,
  SITE_ENTRY = 1 << 16,
  SITE_RETURN = 1 << 17,
  SITE_IN_CALLER = 1 << 18, // at a return address
  SITE_IS_GO = 1 << 19,
  SITE_MAY_LOOP = 1 << 20,
  SITE_LEARNS_CALLERS = 1 << 21,
  SITE_IS_PART = 1 << 22, // split off from the function, which may jump to it
  SITE_SKIPPED_SHIFT = 24,
  SITE_FRAME_SHIFT = 32,
};

// Probes of return instructions cost the most, and those in callers can do their work. So they have
// groups of their own, to be taken out first. A function that others jump to, such as free, can be
// far busier than they are, and its returns have yet another.
enum {
  LATENCY_GROUPS = (PROBE_GROUPS - 1) / 2,
  LATENCY_SHARED_GROUP = PROBE_GROUPS - 1,
};

// Of its entries and callers.
static inline uint8_t latency_group(uint64_t number) {
  return (uint8_t)(number % LATENCY_GROUPS);
}

static inline uint8_t latency_return_group(uint64_t number) {
  return (uint8_t)(LATENCY_GROUPS + latency_group(number));
}

// The words of a note. One with a stack is of a slow call, and one without of a new caller.
enum {
  NOTE_NUMBER,
  NOTE_ENTRY_PC, // in place of which a new caller has whether it needs a probe for certain
  NOTE_ENTRY_SP,
  NOTE_RETURN_ADDRESS,
};

struct latency_settings {
  uint64_t slower_than_ns;
  uint64_t function_count;
};

struct latency_counts {
  uint64_t begun, total_ns, max_ns;
  uint64_t learns_callers;           // the agent's
  uint32_t buckets[LATENCY_BUCKETS]; // the agent empties them
};
