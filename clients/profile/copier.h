// Copies rows of one profile into another, each with all that it refers to, and only once. The
// source may grow meanwhile.
#pragma once

#include "profile/profile.h"
#include "profile/renumbering.h"

// As profile_add_location, but free to change the location.
typedef uint32_t location_adder(void *context, struct profile *to,
                                const struct profile_location *location);

struct profile_copier {
  const struct profile *from;
  struct profile *to;           // fails when out of memory
  location_adder *add_location; // or NULL
  void *context;

  struct renumbering mappings, functions, locations, stacks, threads;
  uint32_t *chain; // stacks that wait for their callers
  struct profile_line *lines;
  size_t chain_capacity, line_capacity;
};

static inline void profile_copier_init(struct profile_copier *copier, const struct profile *from,
                                       struct profile *to) {
  *copier = (struct profile_copier){from, to};
}

// Leaves it ready, and with nothing copied.
void profile_copier_clear(struct profile_copier *copier);

#define AUTO_PROFILE_COPIER CLEANUP(profile_copier_clear)

// Gives the sample the thread and the stack that it has in `to`.
void profile_copier_translate(struct profile_copier *copier, struct profile_sample *sample);
// Also adds it there, at its time, and within the bound on memory.
void profile_copier_add(struct profile_copier *copier, struct timed_sample timed);
// The same two for a wait.
void profile_copier_translate_wait(struct profile_copier *copier, struct profile_wait *wait);
void profile_copier_add_wait(struct profile_copier *copier, struct profile_wait wait);
// Adds every wait of `from`.
void profile_copier_add_waits(struct profile_copier *copier);
// Adds a sample of `from` in the same slot, and with `thread` instead of its own.
void profile_copy_sample(struct profile_copier *copier, const struct profile_sample *sample,
                         const struct profile_thread *thread);

// The whole of a profile. NULL when out of memory.
struct profile *profile_copy(const struct profile *profile);
struct profile *profile_copy_through(const struct profile *profile, location_adder *add,
                                     void *context);
