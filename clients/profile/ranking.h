// Functions in order of their cost, or of its change between two profiles.
#pragma once

#include "base/error.h"
#include "profile/calls.h"
#include "profile/comparison.h"

struct ranked_function {
  const struct call_frame *frame;
  uint64_t self[SIDE_COUNT];
  uint64_t total[SIDE_COUNT]; // a sample counts once, however deep the recursion
};

struct ranking {
  const struct profile *profiles[SIDE_COUNT];
  uint64_t total[SIDE_COUNT];
  struct call_frames frames;
  struct calls calls[SIDE_COUNT];
  struct comparison comparison; // with an old profile
  struct ranked_function *functions;
  size_t count;
};

// By self, then total. With `old`, by the size of their changes, real ones first, and without the
// functions that did not change. The ranking starts zeroed, and must be freed after a failure too.
int ranking_build(struct ranking *ranking, const struct profile *profile, const struct profile *old,
                  struct error *error);
void ranking_sort_by_total(struct ranking *ranking);
void ranking_free(struct ranking *ranking);
#define AUTO_RANKING CLEANUP(ranking_free)

// `weight` as a part of that side's total, from 0 to 1.
double ranking_share(const struct ranking *ranking, enum side side, uint64_t weight);
// The new share minus the old, from -1 to 1.
double ranking_change(const struct ranking *ranking, const uint64_t counts[SIDE_COUNT]);

// Whether glibc, musl or Go start threads with this function. An offset or a version may follow.
bool name_starts_threads(const char *name);
// Whether it is only a place in a module, such as `app+0x1a40`.
bool name_is_offset(const char *name);
