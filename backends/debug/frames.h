// The stack of a stopped thread, and the registers of each frame in it.
#pragma once

#include "backends/debug/invocation.h"

// Limit: one thread's stack. Past it: it is marked as truncated.
#define LIMIT_DEBUG_STACK_BYTES (8 * MIB)

struct frame_registers {
  struct unwind_registers values;
  // Where each value is kept: an address, or one of these.
  uint64_t homes[ARCH_REGISTER_COUNT];
  // Those that the callee is free to overwrite. The unwinder may still take a leaf to spare them.
  uint64_t scratch;
};

enum {
  HOME_UNKNOWN,
  HOME_CPU,
};

// Fills in all but the name. Returns 0, or -EAGAIN to be repeated in a later turn.
int frames_describe(struct invocation *thread, bool with_stack, sonde_DebugInvocation *out);
// Frame 0 is the innermost. May also return -EAGAIN.
int frames_registers(struct invocation *thread, uint32_t frame, struct frame_registers *registers,
                     struct error *error);
// Frees the caches.
void frames_release(void);
