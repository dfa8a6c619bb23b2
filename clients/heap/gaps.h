// What an allocation that was seen in a window stands for in the gaps beside it. Each half of a gap
// is taken to be like the nearest part of a window.
#pragma once

#include "heap/observations.h"

struct heap_reach {
  // How many allocations in the gaps it stands for. A probed program runs more slowly, and by how
  // much is known only roughly, so that has bounds.
  double least, likely, most;
  uint64_t from_ns, to_ns; // the time that they are spread over
  uint64_t at_ns;          // its own place in that
  // Its window closed too soon to see even a prompt free, so it says nothing about other blocks.
  bool is_in_tail;
  uint64_t watched_until_ns; // a later free may have gone unseen; HEAP_NEVER if none can have
};

// `end_ns` is the capture's.
struct heap_reach heap_reach_of(const struct heap_observations *seen,
                                const struct heap_block *block, uint64_t end_ns);

// The share of what it stands for that had been allocated by then.
double heap_reach_share_by(const struct heap_reach *reach, uint64_t time_ns);

// The ends of the time that a closed window stands for. A process that began or ended in a gap has
// only this window on that side.
uint64_t heap_reach_back(const struct heap_windows *windows, size_t index,
                         const struct heap_process *process);
uint64_t heap_reach_on(const struct heap_windows *windows, size_t index,
                       const struct heap_process *process, uint64_t end_ns);

// The share of the time since the first window in which the calls were probed.
double heap_probed_share(const struct heap_windows *windows, uint64_t end_ns);
