// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// V8's capture step, which only helps: it notes the functions of the innermost frames that are not
// optimized. Those may be known only by a closure that will have been collected before long.
#pragma once

#include "runtimes/step.h"

// A frame of JavaScript, in bytes below its frame pointer.
enum {
  V8_CONTEXT_SLOT = 8, // in any other frame, its type times two
  V8_CLOSURE_SLOT = 16,
  V8_BYTECODE_SLOT = 32,
  V8_OFFSET_SLOT = 40, // in baseline code, the feedback vector or its cell
  V8_FEEDBACK_SLOT = 48,
};

enum {
  V8_CLOSURE_INFO, // indexes runtime_plan.at
  // The closures of frames further out have lived long enough to stay.
  V8_NOTED_FRAMES = 48,
};

// An entry has the frame's bytecode for its object, its function for a cookie, and its frame
// pointer.
STEP_INLINE int v8_step(const struct runtime_plan *plan, struct runtime_progress *progress,
                        struct runtime_entry *entry) {
  uint64_t fp = progress->fp;
  if (progress->phase++ == V8_NOTED_FRAMES || fp < progress->sp ||
      !step_load(progress, fp - V8_BYTECODE_SLOT, V8_BYTECODE_SLOT + 8))
    return step_write(entry, RUNTIME_ENTRY_END, 0);
  progress->sp = fp + 8;
  progress->fp = step_u64(progress, V8_BYTECODE_SLOT);
  uint64_t bytecode = step_u64(progress, 0);
  uint64_t closure = step_u64(progress, V8_BYTECODE_SLOT - V8_CLOSURE_SLOT);
  if (!(bytecode & closure & step_u64(progress, V8_BYTECODE_SLOT - V8_CONTEXT_SLOT) & 1))
    return 0;
  step_write(entry, RUNTIME_ENTRY_FRAME, bytecode);
  entry->extra = fp;
  entry->cookie = step_word(closure - 1 + plan->at[V8_CLOSURE_INFO]);
  return RUNTIME_CAPTURE_WROTE;
}
