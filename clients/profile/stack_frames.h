// One stack of a profile as a list of frames, innermost first, with inlined ones expanded.
#pragma once

#include "profile/profile.h"

struct stack_frame {
  const char *name, *file;
  const char *module; // a file's base name, or a runtime's language; "" if unknown
  uint32_t function, line;
  enum profile_code code;
};

// Zeroed is empty.
struct stack_frames {
  struct stack_frame *all;
  size_t count, capacity;
  bool failed; // out of memory; it stays set
};

void stack_frames_free(struct stack_frames *frames);
// Replaces the list. `stack` may be PROFILE_NONE.
void stack_frames_read(struct stack_frames *frames, const struct profile *profile, uint32_t stack);

// For each stack, a hash of its functions' names outside the kernel: the same for all that a reader
// would call one place in the program. NULL when out of memory.
uint64_t *stack_sites(const struct profile *profile);

static inline uint64_t stack_site(const uint64_t *sites, uint32_t stack) {
  return stack == PROFILE_NONE ? 0 : sites[stack];
}
