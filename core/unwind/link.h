// What a walk must work out on a CPU with a link register. There a leaf's return address is on no
// stack, and a frame record may lie anywhere in its frame.
#pragma once

#include "unwind/attempt.h"

// Whether interrupted code that has no rules seems to have its caller in the link register alone,
// and not in the frame record.
bool link_may_hold_caller(struct walk *walk);

// A thread that the kernel is bringing back from a signal handler is seen just past the trampoline,
// perhaps in other code. If the walk begins so, moves it into the trampoline to begin again.
bool link_rewind_signal_return(struct walk *walk);

// For a walk with a loose stack pointer, at a frame that has `rule`. Puts the pointer right if the
// frame keeps a record. False if a step by the rule would rest on a guess.
bool link_settle_sp(struct walk *walk, struct compact_rule rule);

// Whether to believe a step that rests on such a guess.
bool link_confirms(struct walk *walk, const struct attempt *attempt);

// /proc does not tell a blocked thread's link register.
static inline bool link_is_lost(const struct walk *walk, struct compact_rule rule) {
  return ARCH_HAS_LINK_REGISTER && rule.kind == COMPACT_LEAF && !walk->is_return &&
         !walk_knows_link(walk);
}

// Leaves such a leaf and its caller too, which is known only by the call that was made to it.
bool link_step_without(struct walk *walk, struct compact_rule rule);
