// Copies chosen samples from one profile into another, each with only the rows that it refers to.
#pragma once

#include "profile/profile.h"

struct profile_copier {
  const struct profile *from;
  struct profile *to;
  // By the index in `from`: that in `to` plus one, or 0.
  uint32_t *mappings, *functions, *locations, *stacks;
  uint32_t *pending; // stacks between a sample and its nearest caller that has been copied
};

// Borrows both. Like every failure here, one to allocate marks `to`.
void profile_copier_init(struct profile_copier *copier, const struct profile *from,
                         struct profile *to);
void profile_copier_free(struct profile_copier *copier);
// `sample` has a stack of `from`, and is given `thread` instead of its own.
void profile_copy_sample(struct profile_copier *copier, const struct profile_sample *sample,
                         const struct profile_thread *thread);

#define AUTO_PROFILE_COPIER CLEANUP(profile_copier_free)
