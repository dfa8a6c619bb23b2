// Decoded samples, summed by thread, stack, state and time, but not yet named. Its memory is
// bounded: see fold.h. Zeroed is empty.
#pragma once

#include "profile/decoder.h"
#include "profile/renumbering.h"
#include "profile/sample_table.h"

// In place of a module, for the frames that are only markers.
#define MODULE_OF_TRUNCATED UINT64_MAX
#define MODULE_OF_RARE (UINT64_MAX - 1)
#define MODULE_OF_FIRST_TOUCH (UINT64_MAX - 2)

struct aggregate {
  // Its locations are in `frames`. A row's `time_ns` is the sum of its samples' weights, whatever
  // those measure.
  struct sample_table table;
  struct interner frames, threads; // of struct recorded_frame and struct recorded_thread

  uint32_t epoch, perf_map_epoch; // of the decoder
  struct renumbering stack_numbers, thread_numbers;
  uint32_t *chain; // stacks that wait for their callers
  size_t chain_capacity;
};

// Leaves it empty, with its table's choice of slots.
void aggregate_clear(struct aggregate *aggregate);
// Moves the samples out. The caller clears the result.
struct aggregate aggregate_take(struct aggregate *aggregate);

// Turns the decoder's numbers into its own, which hold until the next sample or wait is added.
int aggregate_renumber(struct aggregate *aggregate, const struct profile_decoder *decoder,
                       uint32_t *thread, uint32_t *stack);
// Turns one of its own stacks into the same under a marker. Returns 0 or -ENOMEM.
int aggregate_mark_stack(struct aggregate *aggregate, uint64_t marker, uint32_t *stack);
// `timed` has the decoder's numbers for its thread and stack. Returns 0 or -ENOMEM.
int aggregate_add(struct aggregate *aggregate, const struct profile_decoder *decoder,
                  struct timed_sample timed);
// The same for a wait. It is ignored if samples have no times.
int aggregate_add_wait(struct aggregate *aggregate, const struct profile_decoder *decoder,
                       struct profile_wait wait);

// For each of the decoder's modules, from index 1, whether a sample has a frame in it. NULL when
// out of memory.
bool *aggregate_modules_in_use(const struct aggregate *aggregate,
                               const struct profile_decoder *decoder);
