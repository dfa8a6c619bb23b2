// The top of a thread's stack, read from outside, for samples that perf events did not take.
#pragma once

#include "stacks/walk.h"

// Copies from the stack pointer in the sample's registers into `bytes`, which holds
// LIMIT_STACK_COPY_BYTES. Memory that cannot be read ends the copy, and is no error.
int stack_copy(uint32_t tid, uint8_t *bytes, struct raw_sample *sample);
