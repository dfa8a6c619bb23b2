// The top of a thread's stack, read from outside, for samples that perf events did not take.
#pragma once

#include "profile/walk.h"
#include "proto/request_limits.h"

// Copies from the stack pointer in the sample's registers into `bytes`, which holds
// LIMIT_STACK_COPY_BYTES. Memory that cannot be read ends the copy, and is no error.
int stack_copy(uint32_t tid, uint8_t *bytes, struct raw_sample *sample);

// The kernel's own copy stops at a page that the thread has never used, such as the middle of a
// large buffer. Reading a byte of each page there maps the shared zero page, so that later samples
// are whole. Tries less and less often for one thread.
void stack_touch(struct thread *thread, const struct raw_sample *sample);
