// Tells the agent the signal and the stack that the executor dies with.
#pragma once

#include "base/macros.h"

// A reported stack stops short of the function that `ends_stack` knows by its first byte.
void crash_catch(bool (*ends_stack)(uint64_t function));
// Aborts, with words that follow "crashed with SIGABRT".
_Noreturn void crash_abort(const char *format, ...) PRINTF_LIKE(1);
