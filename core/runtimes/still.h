// The capture step, run from outside on a thread that holds still: one that is blocked or stopped.
#pragma once

#include "runtimes/plan.h"
#include "unwind/arch.h"

// May block. Returns how many entries it wrote, of at most RUNTIME_ENTRIES. They count only if the
// thread has not run meanwhile. `thread_pointer` is 0 if it is not known.
size_t runtime_capture_still(const struct runtime_plan *plan, uint32_t tid,
                             const struct unwind_registers *registers, uint64_t thread_pointer,
                             struct runtime_entry *entries);
