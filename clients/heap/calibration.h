// Fits the weights of one process's blocks to the growth of its anonymous memory, which the kernel
// counts exactly. The windows say who allocates, and the growth says how much. The timing of the
// windows bounds the fit, so that growth elsewhere cannot make a leak of a few stray blocks.
#pragma once

#include "heap/weights.h"

// Sets `*is_fitted` if the weights now agree with the growth because they were made to.
struct heap_fit heap_calibrate(const struct heap_weighed_block *blocks, size_t count,
                               const struct heap_process *process, bool *is_fitted);

// How many bytes the blocks added to the process's resident memory between two measurements.
double heap_resident_growth(const struct heap_weighed_block *blocks, size_t count,
                            const struct heap_process *process, const struct heap_fit *fit,
                            uint64_t from_ns, uint64_t to_ns);
