// Stacks as a tree, and the sums of the samples at them: the part of a profile that grows with a
// capture's length. Locations and threads are just numbers here. Zeroed is empty.
#pragma once

#include "profile/wait_table.h"

#define PROFILE_NONE UINT32_MAX

// What a table has for an index, where PROFILE_NONE stays as it is.
static inline uint32_t profile_index_through(const uint32_t *indexes, uint32_t index) {
  return index == PROFILE_NONE ? index : indexes[index];
}

struct profile_sample {
  uint32_t thread, stack; // the stack may be PROFILE_NONE
  const char *state; // what the thread was doing in a wall-clock profile, such as "sleeping"; or ""
  uint64_t count;    // samples
  uint64_t time_ns;
  uint64_t events; // of `event_name`
  uint32_t slot;   // when: so many `slot_ns` after the profile's start
};

// Adds the count, time and events of `sample` to those of `sum`. Each stops at UINT64_MAX.
void profile_sample_add_values(struct profile_sample *sum, const struct profile_sample *sample);

// A row at its exact time. In a span, the samples follow one another, and fill its `time_ns`.
struct timed_sample {
  struct profile_sample sample;
  uint64_t at_ns;
  bool is_span;
};

// Keeps the samples from `from_ns` up to `to_ns`. False if there is none.
bool timed_sample_clip(struct timed_sample *timed, uint64_t from_ns, uint64_t to_ns);

// How much of its samples' times a profile keeps. Slots double in length when there are too many.
enum profile_times {
  PROFILE_TIMES_NONE,
  PROFILE_TIMES_COARSE, // enough for a timeline's bars
  PROFILE_TIMES_EXACT,  // a row for each sample or span
};

// What a waker did during a wait needs more than a timeline's bars do.
static inline enum profile_times profile_times_for(enum profile_times times, bool has_waits) {
  return times && has_waits ? PROFILE_TIMES_EXACT : times;
}

struct stack_node {
  uint32_t caller; // PROFILE_NONE at a root; always lower than the node's own index
  uint32_t location;
  uint32_t first_callee; // 0 for none
};

// Open addressing. A slot holds an index plus one.
struct row_index {
  uint32_t *slots;
  size_t slot_count, used;
};

struct sample_table {
  struct stack_node *stacks;
  struct profile_sample *rows;
  size_t stack_count, row_count;
  uint64_t slot_ns; // 0 if samples have no times
  bool is_coarse;
  struct wait_table waits; // at the same stacks; kept only where samples have times

  size_t stack_capacity, row_capacity;
  struct row_index stack_index, row_index;
};

// Leaves it empty, with its choice of slots.
void sample_table_clear(struct sample_table *table);
// Before the first sample.
void sample_table_keep_times(struct sample_table *table, enum profile_times times);

// These return 0 or -ENOMEM.
int sample_table_add_stack(struct sample_table *table, uint32_t caller, uint32_t location,
                           uint32_t *stack);
// Adds the values to the row with the same thread, stack, slot, and pointer to a state.
int sample_table_add(struct sample_table *table, const struct profile_sample *sample);
// The same, in the slot or slots of its time.
int sample_table_add_timed(struct sample_table *table, const struct timed_sample *timed);
// Makes one slot of every `factor`.
int sample_table_merge_slots(struct sample_table *table, uint64_t factor);

// Where samples stand for different lengths of time, moves counts between the rows until they are
// in proportion to the times. Their sum stays.
void sample_table_weigh_by_time(struct sample_table *table);
