// Steps over an interpreter's generated code on x86-64, where that keeps no frame pointer.
#pragma once

#include "runtimes/walk.h"

// For code with one small frame, which the runtime called through a pointer from within one of
// `count` `callers`. Searches `most_bytes` of the stack for that call's return address.
enum runtime_step runtime_leave_jit(struct runtime_walk *walk, struct runtime_cursor *cursor,
                                    const struct runtime_symbol *callers, size_t count,
                                    uint64_t most_bytes);
// For a trampoline, whose next few instructions return.
enum runtime_step runtime_leave_trampoline(struct runtime_walk *walk,
                                           struct runtime_cursor *cursor);
