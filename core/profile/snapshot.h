// Snapshots of single threads, for a source that picks its own moments: the registers and the top
// of the stack. Tracers take them, so a process that holds one up does not hold the agent.
#pragma once

#include "profile/snapshot_tracer.h"
#include "profile/source.h"

// Limit: tracers of one capture, among which its processes are shared out. Past it: a process that
// holds its tracer up also costs the others of that tracer their samples.
#define LIMIT_SNAPSHOT_TRACERS 8U

struct snapshot {
  struct list link;
  uint32_t id;
  uint64_t asked_ns;
  struct snapshot_request request;
  struct snapshot_answer answer;
  uint8_t *stack;
  size_t stack_size;
  unsigned note; // for the source
};

struct snapshot_tracer {
  struct snapshots *owner;
  struct tracer_link *link;
  struct list asked;
  bool is_stuck;
};

struct snapshots {
  struct sample_source *source; // woken by each answer, and charged for the tracers' time
  struct snapshot_tracer tracers[LIMIT_SNAPSHOT_TRACERS];
  struct list answered;
  size_t count; // asked or answered
  uint32_t last_id;
  uint64_t cost_ns; // of the tracers, so far
};

void snapshots_init(struct snapshots *snapshots, struct sample_source *source);
// Drops what is left. The tracers exit once their threads are as they were.
void snapshots_close(struct snapshots *snapshots);

// NULL when out of memory. Any other failure comes as its answer.
struct snapshot *snapshots_ask(struct snapshots *snapshots, struct snapshot_request request);
// The oldest that has been answered, or is overdue; or NULL.
struct snapshot *snapshots_first(struct snapshots *snapshots);
// Fails those that have waited for longer than this with -ETIMEDOUT.
void snapshots_expire(struct snapshots *snapshots, uint64_t age_ns);
void snapshot_free(struct snapshots *snapshots, struct snapshot *snapshot);

// Of one whose result is 0. Borrows its stack.
struct raw_sample snapshot_raw(const struct snapshot *snapshot);
