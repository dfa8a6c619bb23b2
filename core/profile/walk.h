// From one raw sample to a stack of (module, address) frames, using the mappings of its process.
#pragma once

#include "profile/sample.h"
#include "profile/tracker.h"

// Limit: frames in a stack. Past it: it is marked `[truncated]`.
#define LIMIT_STACK_FRAMES (32 * 1024U)

const char *truncation_name(enum truncation truncation);

// The caches and scratch space that all captures share. The first reference makes it.
struct walker;

struct walker *walker_ref(void);
void walker_unref(struct walker *walker);

// Returns 0, -EAGAIN to be repeated in a later turn, or -EINPROGRESS to be repeated once a helper
// has answered: the stack is then what is known so far, marked. It is valid until the next walk.
int walker_walk(struct walker *walker, struct tracker *tracker, struct thread *thread,
                struct raw_sample *sample, struct stack *stack);
