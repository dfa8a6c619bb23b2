// Fits the weights of one process's blocks to the growth of its anonymous memory, which the kernel
// counts exactly. The windows say who allocates, and the growth says how much. Each phase of the
// program is fitted by itself. The timing of the windows bounds the fit, so that growth elsewhere
// cannot make a leak of a few stray blocks.
#pragma once

#include "heap/weights.h"

// Sets each block's `fit`. Returns 0 or -ENOMEM.
int heap_calibrate(struct heap_weighed_block *blocks, size_t count,
                   const struct heap_observations *seen, const struct heap_process *measured,
                   uint64_t end_ns);
