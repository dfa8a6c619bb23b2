// A thread's stack, as the agent gave it and as people read it.
#pragma once

#include "debug/debugger.h"

// Limit: inlined calls shown for one frame. Past it: the rest are left out.
#define LIMIT_DEBUG_INLINED_CALLS 32U

struct debug_frame {
  struct debug_module *module; // NULL for an address in none
  uint64_t address;            // the module's own; in a caller, inside the call
  // Zeroed unless the frame is a runtime's, whose address is then its line.
  struct recorded_function function;
};

// Zeroed is empty.
struct backtrace {
  uint32_t tid;
  char name[pb_membersize(sonde_DebugInvocation, name)];
  char truncation[pb_membersize(sonde_DebugInvocation, truncation)];
  sonde_DebugState state;
  bool is_job_stopped;
  struct debug_frame *frames;
  size_t count;
};

struct backtraces {
  struct backtrace *all;
  size_t count, capacity;
};

// Takes all but the frames from `invocation`, and makes room for `capacity` of them.
int backtrace_begin(struct backtrace *trace, const sonde_DebugInvocation *invocation,
                    size_t capacity);
int backtrace_decode(struct backtrace *trace, struct debugger *debugger,
                     const sonde_DebugInvocation *invocation);
void backtrace_free(struct backtrace *trace);
// Of one thread, or of all for 0.
int backtraces_fetch(struct backtraces *traces, struct debugger *debugger, uint32_t tid);
void backtraces_free(struct backtraces *traces);

// As debug_module_name, for any frame.
size_t frame_names(const struct debug_frame *frame, struct frame_name *names, size_t capacity);
// The innermost name of a frame.
void frame_write(const struct debug_frame *frame, struct buffer *out);
// A line for each frame and inlined call, and one that says so if the stack is cut.
void backtrace_write(const struct backtrace *trace, struct buffer *out);
// "", or the likes of " [blocked in the kernel]".
const char *backtrace_remark(const struct backtrace *trace);
