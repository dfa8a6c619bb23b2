// Frames as people read them: one for each name, with inlined frames expanded.
#pragma once

#include "base/buffer.h"
#include "profile/profile.h"

// Limit: frames visited while naming and merging them. Past it: refused.
#define LIMIT_CALL_TREE_STEPS 400000000U

// How folded stacks mark a frame of the kernel.
#define FOLDED_KERNEL_SUFFIX "_[k]"

enum side {
  SIDE_NEW, // also the only side of a single profile
  SIDE_OLD,
  SIDE_COUNT,
};

enum call_frame_kind {
  FRAME_NATIVE,
  FRAME_KERNEL,
  FRAME_JIT,
  FRAME_RUNTIME,
  FRAME_TRUNCATED, // or folded
  FRAME_THREAD,
  FRAME_STATE,
};

// One name. JIT, runtime and native code of one name are one frame, as folded files cannot tell
// them apart.
struct call_frame {
  const char *name;
  const char *module; // a file's base name; "" if unknown
  enum call_frame_kind kind;
};

// Of one profile, or of both in a comparison. Zeroed is empty.
struct call_frames {
  struct call_frame *all;
  uint32_t count;
  size_t capacity;
  struct interner keys;
};

void call_frames_free(struct call_frames *frames);

struct frame_run {
  uint32_t first, count; // in the resolver's `runs`, outermost first
};

// Finds the frames of one profile, and adds those that are new. Zeroed but for the first four
// fields is ready. A failure stays in `result`, and yields frame 0 or an empty run.
struct frame_resolver {
  struct call_frames *frames;
  const struct profile *profile;
  enum side side;
  bool spells_as_folded;

  struct frame_run *locations;
  uint32_t *runs;
  size_t run_size, run_capacity;
  struct buffer key;
  uint64_t steps;
  int result;
};

void frame_resolver_free(struct frame_resolver *resolver);
// Keeps the first failure. Returns 0.
uint32_t frame_resolver_fail(struct frame_resolver *resolver, int result);

struct frame_run frame_resolver_location(struct frame_resolver *resolver, uint32_t location);
uint32_t frame_resolver_thread(struct frame_resolver *resolver, uint32_t thread);
// PROFILE_NONE for a thread that was running.
uint32_t frame_resolver_state(struct frame_resolver *resolver, const char *state);

enum call_frame_kind call_frame_kind_of(const struct profile *profile, uint32_t mapping,
                                        const char *name);
