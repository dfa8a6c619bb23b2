// The limit on the whole agent's memory: what is resident, and what the kernel holds for it. Near
// the limit, caches and history are dropped and new captures refused.
#pragma once

#include "base/error.h"

// Limit: the least memory budget. Past it: less is refused.
#define LIMIT_MEMORY_BUDGET_MIN_BYTES (8 * MIB)

struct memory_budget_state {
  uint64_t budget_bytes; // 0 for none
  uint64_t used_bytes;
  uint64_t evictions, refusals;
};

void memory_budget_set(uint64_t bytes);
struct memory_budget_state memory_budget_state(void);

// For memory that is the agent's but is not resident in it, or not yet: perf rings, files in
// memory, and queues that may fill.
void memory_budget_reserve(uint64_t bytes);
void memory_budget_release(uint64_t bytes);

// `evict` frees about so many bytes if it can, the least missed first, and up to `evictable()`.
void memory_budget_on_pressure(void (*evict)(uint64_t bytes), uint64_t (*evictable)(void));
// Cheap enough to call after any batch of work.
void memory_budget_enforce(void);

// Evicts until a capture that needs `bytes` would be admitted, unless that cannot be enough.
void memory_budget_make_room(uint64_t bytes);
// How much a new capture may take; UINT64_MAX with no budget.
uint64_t memory_budget_room(void);
// Returns 0, or -ENOSPC with the reason if a capture that needs `bytes` does not fit.
int memory_budget_admit(uint64_t bytes, struct error *error);
