// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Reads what a runtime's frames need at the instant of a sample. This is compiled twice: into BPF,
// and into the agent, for threads that are blocked or stopped. See step.h for what it needs.
#pragma once

#include "runtimes/php/capture.h"
#include "runtimes/python/capture.h"
#include "runtimes/ruby/capture.h"
#include "runtimes/v8/capture.h"

// Repeat it, with the next entry after each RUNTIME_CAPTURE_WROTE, until RUNTIME_CAPTURE_LAST,
// RUNTIME_ENTRIES entries or RUNTIME_STEPS steps. Where `kind` is a constant, the compiler leaves
// out the other runtimes.
STEP_INLINE int runtime_capture_step_of(uint32_t kind, const struct runtime_plan *plan,
                                        struct runtime_memo *memo,
                                        struct runtime_progress *progress,
                                        struct runtime_entry *entry) {
  int result = RUNTIME_CAPTURE_LAST;
  if (!progress->written) {
    result = step_write(entry, RUNTIME_ENTRY_START, progress->thread_pointer);
    entry->position = plan->serial;
  } else if (progress->text_index) {
    result = step_write_text(progress, entry);
  } else if (kind == RUNTIME_PYTHON) {
    result = python_step(plan, memo, progress, entry);
  } else if (kind == RUNTIME_V8) {
    result = v8_step(plan, progress, entry);
  } else if (kind == RUNTIME_RUBY) {
    result = ruby_step(plan, memo, progress, entry);
  } else if (kind == RUNTIME_PHP) {
    result = php_step(plan, memo, progress, entry);
  }
  progress->written += result & RUNTIME_CAPTURE_WROTE;
  return result;
}

STEP_INLINE int runtime_capture_step(const struct runtime_plan *plan, struct runtime_memo *memo,
                                     struct runtime_progress *progress,
                                     struct runtime_entry *entry) {
  return runtime_capture_step_of(plan->kind, plan, memo, progress, entry);
}
