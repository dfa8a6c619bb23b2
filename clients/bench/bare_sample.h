// The least that any sampling profiler can cost: the kernel takes a sample with no stack, into a
// ring that nobody reads. The event is the CPU clock, as sonde's is.
#pragma once

#include "base/error.h"
#include <sys/types.h>

struct bare_ring {
  int fd;
  void *page;
};

// Zeroed is empty.
struct bare_sampler {
  struct bare_ring *rings;
  size_t count;
};

// Samples the process and its later threads and children, until it is freed.
int bare_sampler_attach(struct bare_sampler *sampler, pid_t pid, uint32_t hz, struct error *error);
void bare_sampler_free(struct bare_sampler *sampler);

// Whether this user may sample the kernel's code as well.
bool bare_may_sample_kernel(void);

// The median time that one such sample takes from a thread, seen by the thread itself as a jump of
// the clock. What the sample does to caches is not in it. Not finite if no sample came.
int bare_sample_time(uint32_t hz, double seconds, double *time_us, struct error *error);
