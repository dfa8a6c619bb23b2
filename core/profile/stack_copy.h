// Keeps the kernel's copies of a thread's stack whole.
#pragma once

#include "profile/walk.h"
#include "proto/request_limits.h"

// The kernel's own copy stops at a page that the thread has never used, such as the middle of a
// large buffer. Reading a byte of each page there maps the shared zero page, so that later samples
// are whole. Tries less and less often for one thread.
void stack_touch(struct thread *thread, const struct raw_sample *sample);
