// What a thread was waiting for, as far as its stack tells.
#pragma once

#include "profile/stack_frames.h"

enum wait_kind {
  // Never idle.
  WAIT_FOR_CPU,
  WAIT_FOR_QUOTA,
  WAIT_FOR_LOCK,
  WAIT_FOR_INTERPRETER,
  WAIT_FOR_SAFEPOINT,
  WAIT_FOR_DISK,
  WAIT_FOR_KERNEL,
  WAIT_FOR_CONTINUE,
  WAIT_FOR_READER,
  WAIT_FOR_WRITER,
  // Idle or not, by how the thread behaves.
  WAIT_FOR_CONDITION,
  WAIT_FOR_POLL,
  WAIT_FOR_SLEEP,
  WAIT_FOR_CHILD,
  WAIT_FOR_UNKNOWN,
  // Always idle.
  WAIT_FOR_EVENTS,
  WAIT_FOR_WORK,
  WAIT_KINDS,
};

static inline bool wait_kind_is_for_cpu(enum wait_kind kind) {
  return kind <= WAIT_FOR_QUOTA;
}

static inline bool wait_kind_is_idle(enum wait_kind kind) {
  return kind >= WAIT_FOR_EVENTS;
}

static inline bool wait_kind_is_undecided(enum wait_kind kind) {
  return kind >= WAIT_FOR_CONDITION && kind <= WAIT_FOR_UNKNOWN;
}

// One word for JSON, and what follows "waiting for".
const char *wait_kind_name(enum wait_kind kind);
const char *wait_kind_phrase(enum wait_kind kind);

struct stack_verdict {
  enum wait_kind kind;
  uint32_t depth;  // frames of the program's own; UINT32_MAX if the stack is not whole
  bool is_in_task; // that a known pool or event loop is running
  uint64_t
      place; // a hash of the program's own frames, or if it has none, of all outside the kernel
  size_t named_by; // the frame that settled the kind
};

struct stack_judge;

// For the stacks of one profile. NULL when out of memory.
struct stack_judge *stack_judge_new(const struct profile *profile);
void stack_judge_free(struct stack_judge *judge);

struct stack_verdict stack_judge_verdict(struct stack_judge *judge,
                                         const struct stack_frames *frames,
                                         bool is_woken_by_thread);
// False for a frame of the kernel, the C library, or a runtime and its library for waiting.
bool stack_judge_is_own(struct stack_judge *judge, const struct stack_frame *frame);
// Whether it is of an interpreter's own C code.
bool stack_judge_is_plumbing(struct stack_judge *judge, const struct stack_frame *frame);
