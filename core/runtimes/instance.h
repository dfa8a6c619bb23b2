// A runtime that runs in a process: all that the walker needs of it.
#pragma once

#include "runtimes/walk.h"

struct runtime_instance {
  struct runtime_facts facts;
  uint64_t notes[RUNTIME_NOTE_WORDS];
};

// NULL when out of memory.
struct runtime_instance *runtime_instance_new(const struct runtime_build *build, uint32_t pid);
// That of a child which has just been forked, or NULL.
struct runtime_instance *runtime_instance_fork(const struct runtime_instance *parent, uint32_t pid);
// Accepts NULL.
void runtime_instance_free(struct runtime_instance *instance);

// What must be read at each sample, or NULL if nothing need be. Accepts NULL.
const struct runtime_plan *runtime_instance_plan(const struct runtime_instance *instance);

// Sets all of `walk` but the module, the options, the time and the room for frames. `captured` is
// what came with the sample.
void runtime_walk_begin(struct runtime_walk *walk, struct runtime_instance *instance,
                        const void *captured, size_t captured_size);
// For unwind_input.step_runtime.
enum runtime_step runtime_walk_step(struct runtime_walk *walk, struct runtime_cursor *cursor);
// Finds the functions. If `walk->is_waiting` is then set, call runtime_facts_send and start again.
void runtime_walk_end(struct runtime_walk *walk, const struct unwind_frame *native, size_t count,
                      bool is_whole, const void *jit);

// A sentence that says why the build has only native frames, or NULL if it is known. It lasts
// until the next.
const char *runtime_instance_problem(const struct runtime_instance *instance);
// The same for a running thread, where no source reads its frames at the sample.
const char *runtime_instance_needs_bpf(const struct runtime_instance *instance);
