#include "profile/runtime_frames.h"

#include "runtimes/instance.h"
#include <errno.h>

struct runtime_frames {
  struct runtime_walk walk;
  struct process_runtime *runtime;
  const struct raw_sample *sample;
  const struct region *code; // the runtime's, whose module can change as it is prepared
  size_t capacity;
  struct unwind_frame merged[]; // and then twice as many of the walk's frames
};

struct runtime_frames *runtime_frames_new(size_t capacity) {
  struct runtime_frames *frames = malloc(
      sizeof *frames + capacity * (sizeof *frames->merged + 2 * sizeof *frames->walk.frames));
  if (!frames)
    return NULL;
  frames->capacity = capacity;
  frames->walk = (struct runtime_walk){.frames = (void *)(frames->merged + capacity),
                                       .capacity = 2 * capacity};
  return frames;
}

void runtime_frames_skip(const struct tracker *tracker, const struct raw_sample *sample) {
  if (LIKELY(!sample->runtime_size))
    return;
  const struct thread *thread = tracker_find_thread(tracker, sample->header.tid)
                                    ?: tracker_find_thread(tracker, sample->header.pid);
  const struct process_runtime *runtime = thread ? thread->process->runtime : NULL;
  if (runtime && runtime->instance)
    runtime_walk_begin(&(struct runtime_walk){0}, runtime->instance, sample->runtime,
                       sample->runtime_size);
}

bool runtime_frames_begin(struct runtime_frames *frames, const struct process *process,
                          const struct raw_sample *sample) {
  struct process_runtime *runtime = process->runtime;
  if (LIKELY(!runtime || !runtime->instance))
    return false;
  const struct runtime_build *build = &runtime->instance->facts.build;
  const struct region *region = address_space_find(process->space, build->code_start);
  if (!region || !region->module)
    return false;
  frames->code = region;
  frames->runtime = runtime;
  frames->sample = sample;
  frames->walk.time_ns = sample->header.time_ns;
  frames->walk.shows_native =
      runtime->options->frames == sonde_RuntimeFrames_RUNTIME_FRAMES_WITH_NATIVE;
  runtime_walk_begin(&frames->walk, runtime->instance, sample->runtime, sample->runtime_size);
  return true;
}

enum runtime_step runtime_frames_step(struct runtime_frames *frames,
                                      struct runtime_cursor *cursor) {
  frames->walk.module = frames->code->module;
  return runtime_walk_step(&frames->walk, cursor);
}

bool runtime_frames_are_waiting(const struct runtime_frames *frames) {
  return frames->walk.is_waiting;
}

static bool passes_through_runtime(const struct runtime_walk *walk) {
  for (size_t i = 0; i < walk->native_count; i++)
    if (walk->native[i].module == walk->module)
      return true;
  return false;
}

// Says why a stack lacks the program's functions, if it does.
static void explain(struct runtime_frames *frames, struct stack *stack) {
  const struct runtime_walk *walk = &frames->walk;
  struct runtime_instance *instance = frames->runtime->instance;
  bool lacks_capture = process_runtime_plan(frames->runtime) && !walk->entries;
  stack->notice = runtime_instance_problem(instance);
  bool can_capture = !lacks_capture || process_runtime_offer_plan(frames->runtime);
  // To a runtime whose frames are on the stack, a capture is only a help.
  lacks_capture &= walk->facts->runtime->frames != NULL;
  if (lacks_capture && !can_capture) {
    if (frames->sample->header.kind == SAMPLE_RUNNING && passes_through_runtime(walk))
      stack->notice = runtime_instance_needs_bpf(instance);
  } else if (walk->has_failed || (lacks_capture && passes_through_runtime(walk))) {
    stack->warning = "stacks_without_runtime_frames";
  } else if (walk->is_unnamed) {
    stack->warning = "stacks_with_unnamed_functions";
  }
}

int runtime_frames_merge(struct runtime_frames *frames, struct stack *stack, size_t kernel_count,
                         const struct module *jit) {
  struct runtime_walk *walk = &frames->walk;
  const struct sample_header *header = &frames->sample->header;
  walk->module = frames->code->module;
  runtime_walk_end(walk, stack->frames + kernel_count, stack->count - kernel_count,
                   !stack->truncation, jit);
  if (walk->is_waiting) {
    int result = runtime_facts_send(walk->facts, header->tid, header->time_ns);
    frames->runtime->options->active_ns = walk->facts->asked_ns;
    return result == -ENOMEM ? 0 : result;
  }
  explain(frames, stack);
  if (!walk->count)
    return 0;
  memcpy(frames->merged, stack->frames, kernel_count * sizeof *stack->frames);
  stack->frames = frames->merged;
  stack->count = kernel_count + runtime_merge(walk, frames->merged + kernel_count,
                                              frames->capacity - kernel_count);
  if (walk->is_cut && !stack->truncation)
    stack->truncation = TRUNCATION_DEEP_STACK;
  return 0;
}
