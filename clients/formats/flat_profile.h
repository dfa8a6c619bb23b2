// A profile as other viewers take it: one frame for each call, inlined or not, a last one for a
// thread's state, and each thread's samples in the order of their times.
#pragma once

#include "formats/json_stream.h"
#include "profile/call_frames.h"

// The key of `functions`: as in a call tree, they are told apart by name, and by being the
// kernel's.
struct flat_function_key {
  const char *name;
  uint64_t is_kernel;
};

struct flat_function {
  const char *name, *file; // the file is "" if unknown
  uint32_t mapping;        // or PROFILE_NONE
  enum call_frame_kind kind;
};

struct flat_frame {
  uint32_t function, line;
};

struct flat_sample {
  const struct profile_sample *row;
  uint32_t stack; // or PROFILE_NONE
};

struct flat_wait {
  const struct profile_wait *wait;
  const char *name;                  // such as "waiting for a lock"
  uint64_t from_ns, woken_ns, to_ns; // since the profile's start, or 0
  uint32_t stack, waker_stack;       // or PROFILE_NONE
  bool is_idle;
};

// Zeroed is empty.
struct flat_profile {
  const struct profile *profile;
  struct flat_function *functions;
  struct interner function_keys, frames; // the latter of struct flat_frame
  struct sample_table tree;              // only its stacks, whose locations are frames
  struct flat_sample *samples;           // by thread, then by time; none without weight
  struct flat_wait *waits;               // by thread, then by time
  size_t sample_count, wait_count, function_capacity;
  struct interner state_names;
};

// Without `keeps_lines`, each function is one frame, with its own number. Returns 0 or -ENOMEM.
int flat_profile_build(struct flat_profile *flat, const struct profile *profile, bool keeps_lines);
void flat_profile_free(struct flat_profile *flat);

// Extends a stack by a frame that is only this text, in brackets. Returns 0 or -ENOMEM.
int flat_profile_add_marker(struct flat_profile *flat, const char *text, uint32_t *stack);

struct thread_label {
  char text[96];
};

// "NAME (TID)"; and that of a wait's waker, or else its cause, such as "timer".
struct thread_label thread_label(const struct profile *profile, uint32_t index);
struct thread_label waker_label(const struct profile *profile, const struct profile_wait *wait);

// Where the samples of the thread that starts at `first` end.
size_t flat_profile_thread_end(const struct flat_profile *flat, size_t first);
// The time that a sample stands for, on average; 0 if the profile is not weighed by time.
uint64_t flat_profile_period_ns(const struct flat_profile *flat);
// The member "sonde": what the weights mean, which only sonde's own reader looks at.
void flat_profile_put_info(const struct flat_profile *flat, struct json_stream *json);
