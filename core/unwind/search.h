// Searches of the stack for return addresses, where no rule says where to look.
#pragma once

#include "unwind/attempt.h"

// Whether the attempt, which leads to no return address, shows its frame to be the first of a
// coroutine's stack. `is_confirmed`: the frame's rule and its code agree on where it would be.
bool search_shows_entry(struct walk *walk, const struct attempt *attempt, bool is_confirmed);

// For JIT code that is about to be left by its frame pointer: whether that is a caller's, which
// code in between has saved with its return address, but not set.
bool search_shows_skipped_frame(struct walk *walk);

// These two are for JIT code on a CPU whose calls push their return address. They take one only if
// it follows an indirect call in compiled code, and if that code's rules lead on to more.

// Tries a frame of 16 bytes with no record, which is that of CPython's trampolines.
bool search_small_frame(struct walk *walk, struct attempt *attempt);

// Leaves the last frame for the nearest such address, or else ends the walk with `otherwise`.
bool search_step(struct walk *walk, enum unwind_end otherwise);
