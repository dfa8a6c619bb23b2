// How many blocks each observed one stands for, and until when.
//
// A block that outlives its window may be freed unseen. If so its address comes up again, and a
// later window may see that. So for each stack, the share of such survivors that were later found
// dead tells a leak (none) from a pool that is recycled, and gives the pool's size as in capture
// and recapture. A pool's survivors count as a leak only as far as the windows saw more allocations
// than frees.
#pragma once

#include "heap/gaps.h"

// What was learned from the survivors of one stack in one process.
struct heap_site {
  double survivors, recaptured, recaptured_age_ns;
  bool is_doubted; // some were recaptured, or only they can be what the windows saw freed
};

// What a process's measured growth may adjust.
struct heap_fit {
  double scale;      // of the likely reach, within its bounds
  double slack[2];   // factors on those bounds, for the error of sampling
  bool is_matched;   // the growth was reached, so the scale holds for the freed blocks too
  double pool_share; // of the pools' estimated sizes, that the process has room for
};

#define HEAP_UNFITTED ((struct heap_fit){1, {1, 1}, false, 1})

struct heap_weighed_block {
  const struct heap_block *block;
  struct heap_reach reach;
  const struct heap_site *site; // NULL unless it outlived its window
  // Of the survivors of doubted stacks, the share that no free balanced: in its
  // window, and in the whole capture.
  double window_growth, steady_growth;
  struct heap_fit fit;
};

struct heap_weight {
  double allocated;
  // Of those, so many stay until the block's own free, and so many others until `pooled_until_ns`.
  // The rest were freed at once.
  double kept, pooled;
  uint64_t pooled_until_ns;
  double added; // to the process in the gaps: the kept ones, or those that filled a pool
};

struct heap_weights {
  struct heap_weighed_block *blocks; // by process, and then in order
  size_t count;
  struct heap_site *sites;
};

// Returns 0 or -ENOMEM. Free it either way.
int heap_weights_build(struct heap_weights *weights, const struct heap_observations *seen,
                       uint64_t end_ns);
void heap_weights_free(struct heap_weights *weights);

struct heap_weight heap_weigh(const struct heap_weighed_block *weighed,
                              const struct heap_process *process, const struct heap_fit *fit);
