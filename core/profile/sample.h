// One sample, at each stage of its way: raw, as a source saw it, and after the walk.
#pragma once

#include "proto/profile.pb.h"
#include "unwind/unwind.h"

enum sample_kind {
  SAMPLE_RUNNING, // where a running thread was when its event fired
  SAMPLE_SWITCH,  // where a thread was as it left its CPU
  SAMPLE_BLOCKED, // where a thread was found while it was off its CPU
  SAMPLE_WAIT,    // where a thread had waited, as it regained a CPU
  SAMPLE_WAKER,   // what woke a thread from a long wait; comes before that wait
  SAMPLE_EVENT,   // where a thread was at a trace event
};

// A wait that ended at the sample's time.
struct measured_wait {
  uint64_t first_ns; // before `since_ns` if it goes on from waits that timed out in the same place
  uint64_t since_ns, woken_ns;
  // The samples that a drawn wait stands for. For an exact one the engine sets them.
  uint64_t blocked_count, runnable_count;
  uint8_t state, cause; // a sonde_ThreadState, and a sonde_WaitCause
  bool is_exact, is_long, is_for_totals, has_user_stack, has_waker, began_earlier, was_throttled;
  // The engine sets the rest. The stack is one that it read during the wait, as a held_stack.
  bool may_repeat;
  uint8_t read_truncation;
  uint32_t read_stack, read_epoch;
};

// What both stages share.
struct sample_header {
  enum sample_kind kind;
  uint32_t cpu, pid, tid; // ids in the agent's pid namespace
  uint64_t time_ns;       // on the agent's CLOCK_MONOTONIC
  // The values, by kind.
  union {
    struct {
      uint64_t weight;   // nanoseconds or events, as ProfileStarted.weight_is_time says
      uint32_t multiple; // how many samples of that weight it stands for; the engine sets it
    } running;
    struct {
      sonde_ThreadState state;
    } blocked;
    struct measured_wait wait;
    struct {
      uint32_t wakee_tid;
      uint64_t since_ns; // of its wait
    } waker;
    struct {
      uint64_t trace_ns; // on the clock of tracefs, which has no namespaces
    } event;
  };
};

// Borrows all that it points to. The engine copies what it must keep.
struct raw_sample {
  struct sample_header header;
  enum {
    USER_STATE_NONE, // a kernel thread, or a process that has given up its memory
    USER_STATE_NATIVE,
    USER_STATE_32_BIT,
  } user_state;
  // The registers, the pieces of stack and the kernel's frame-pointer chain. A source zeroes what
  // it does not have, and the walker fills in the callbacks.
  struct unwind_input user;
  bool stack_is_full; // as much was copied as was asked for
  // 64-bit addresses, innermost first, the callers' being return addresses; any alignment.
  const uint8_t *kernel_chain;
  size_t kernel_depth;
  // What the process's runtime needed read at that instant; 8-byte aligned.
  const void *runtime;
  size_t runtime_size;
  // 0, unless the source is behind with the process's mappings. Then it is 1 more than how often it
  // has lost or missed a record so far.
  uint32_t mapping_doubt;
};

enum truncation {
  TRUNCATION_NONE,
  TRUNCATION_DEEP_STACK,       // deeper than the copy
  TRUNCATION_UNREADABLE_STACK, // the copy stopped early, at a page that was not in memory
  TRUNCATION_NO_RULE,
  TRUNCATION_BAD_FILE,
  TRUNCATION_NO_MAPPING,
  TRUNCATION_32_BIT,
  TRUNCATION_NOT_SEEN,      // the time is known, but no stack was read for it
  TRUNCATION_NOT_PERMITTED, // the agent may not read the thread
  TRUNCATION_TIMED_OUT,     // a file or the mappings were not read in time
  TRUNCATION_IN_DOUBT,      // other code may have been mapped at the time
  TRUNCATION_COUNT,
};

// A frame has a stack address, a `struct module` or NULL, and an address in that module. The
// module's kind is the frame's: native, kernel, JIT or a runtime's. In a runtime's module the
// address stands for a function and a position in it.
struct stack {
  struct unwind_frame *frames; // innermost first
  size_t count;
  enum truncation truncation;
  // If it lacks a runtime's functions: a sentence for the user, or else what to count it as.
  const char *notice, *warning;
};

struct sample {
  struct sample_header header;
  struct thread *thread;
  struct stack stack;
};
