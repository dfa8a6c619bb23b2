// Fits one process's blocks to its growth, which a sample of its page faults first splits by the
// size of the blocks that it is in.
#pragma once

#include "heap/touchers.h"

struct heap_growth {
  struct heap_page *pages; // in order of time
  size_t count;
  double scale; // from their bytes to the measured growth
};

// Sets each block's `fit`, and reorders them. `touches` are the process's, in order of address.
// Returns 0 or -ENOMEM. Free `pages` either way.
int heap_growth_fit(struct heap_growth *growth, const struct heap_observations *seen,
                    const struct heap_process *process, struct heap_weighed_block *blocks,
                    size_t block_count, const struct heap_touch *touches, size_t touch_count,
                    uint64_t end_ns);
