// From one raw sample to a stack of (module, address) frames, using the mappings of its process.
#pragma once

#include "profile/tracker.h"

// Limit: frames in a stack. Past it: it is marked `[truncated]`.
#define LIMIT_STACK_FRAMES 4608U

enum truncation {
  TRUNCATION_NONE,
  TRUNCATION_DEEP_STACK,       // deeper than the copy
  TRUNCATION_UNREADABLE_STACK, // the copy stopped early, at a page that was not in memory
  TRUNCATION_NO_RULE,
  TRUNCATION_BAD_FILE,
  TRUNCATION_NO_MAPPING,
  TRUNCATION_32_BIT,
  TRUNCATION_NOT_SEEN,      // the time is known, but no stack was read for it
  TRUNCATION_NOT_PERMITTED, // the agent may not read the thread
  TRUNCATION_COUNT,
};

const char *truncation_name(enum truncation truncation);

struct raw_sample {
  enum {
    USER_STATE_NONE, // a kernel thread, or a process that has given up its memory
    USER_STATE_NATIVE,
    USER_STATE_32_BIT,
  } user_state;
  struct unwind_input user; // the walker fills in its callback
  bool stack_is_full;       // as much was copied as was asked for
  // 64-bit addresses, innermost first, the callers' being return addresses; any alignment.
  const uint8_t *kernel_chain;
  size_t kernel_depth;
};

struct stack {
  struct unwind_frame *frames; // innermost first; each module is a `struct module`, or NULL
  size_t count;
  enum truncation truncation;
};

// The caches and scratch space that all captures share. The first reference makes it.
struct walker;

struct walker *walker_ref(void);
void walker_unref(struct walker *walker);

// Returns 0, or -EAGAIN to be repeated in a later turn. The stack is valid until the next walk.
int walker_walk(struct walker *walker, struct tracker *tracker, struct thread *thread,
                struct raw_sample *sample, struct stack *stack);
