// A second source inside a capture of stacks, for running threads that one perf sample cannot show
// whole: those with a deep stack, or in an interpreter. Its samples take the capture's pipeline.
#pragma once

#include "profile/source.h"
#include "profile/throttle.h"

// Zeroed has not begun.
struct stacks_sampler {
  enum {
    SAMPLER_UNUSED,
    SAMPLER_OPENING,
    SAMPLER_PLANNING, // until it can read the frames of the process's runtime
    SAMPLER_RUNNING,
    SAMPLER_FAILED,
  } state;
  struct sample_source *source;
  sonde_ProfileRequest request;
  struct throttle throttle;
};

// Does a slice of opening or reading. True if there is more to do at once. `type` may be NULL.
bool stacks_sampler_run(struct stacks_sampler *sampler, const struct source_type *type,
                        struct sample_source *outer);
// As source_type.close.
int stacks_sampler_close(struct stacks_sampler *sampler);
