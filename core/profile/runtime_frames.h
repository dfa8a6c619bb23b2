// The walker's dealings with a process's runtime, for one sample at a time.
#pragma once

#include "profile/sample.h"
#include "profile/tracker.h"

// Scratch space, for stacks of up to `capacity` frames. NULL when out of memory; given to free().
struct runtime_frames *runtime_frames_new(size_t capacity);

// For a sample that will not be walked, as it may have the only copy of some names.
void runtime_frames_skip(const struct tracker *tracker, const struct raw_sample *sample);

// Before the native walk. Returns false if the process has no runtime, and the rest is not needed.
bool runtime_frames_begin(struct runtime_frames *frames, const struct process *process,
                          const struct raw_sample *sample);
// For unwind_input.step_runtime.
enum runtime_step runtime_frames_step(struct runtime_frames *frames, struct runtime_cursor *cursor);
// Whether a step has asked for something.
bool runtime_frames_are_waiting(const struct runtime_frames *frames);
// Puts the program's functions among the stack's frames, after the first `kernel_count`. `jit` is
// the module of generated code. Returns 0, or else -EAGAIN or -EINPROGRESS with the stack
// unchanged.
int runtime_frames_merge(struct runtime_frames *frames, struct stack *stack, size_t kernel_count,
                         const struct module *jit);
