// The calls in one profile's stacks. Sums by function need no paths merged by name, so this walks
// the stacks as they are, at a third of the cost of a call tree.
#pragma once

#include "profile/call_frames.h"

struct calls {
  struct frame_resolver resolver;
  struct call_links {
    uint64_t weight;                // of the samples at or below it
    uint32_t first_callee, sibling; // each plus one, and only those that have weight
  } * links;                        // for each stack, plus one; the first stands above the roots
};

// Adds every frame that has weight, so that none is added later. `calls` must be freed after a
// failure too.
int calls_build(struct calls *calls, struct call_frames *frames, const struct profile *profile,
                enum side side);
void calls_free(struct calls *calls);

// The innermost frame of a sample that has weight; its thread's, if it has no stack.
uint32_t calls_leaf(struct calls *calls, const struct profile_sample *sample);

struct call {
  uint32_t caller, callee; // frames; the caller is PROFILE_NONE at a root
  uint64_t weight;
  bool is_leaving;
};

// Depth first: each call is entered, and after all below it, left.
void calls_visit(struct calls *calls, void (*visit)(void *context, struct call call),
                 void *context);

// Adds the weight of a call to `sum`, unless it is within another that did. `active` starts at 0.
static inline void call_count_once(struct call call, uint32_t *active, uint64_t *sum) {
  if (call.is_leaving)
    --*active;
  else if ((*active)++ == 0)
    *sum += call.weight;
}
