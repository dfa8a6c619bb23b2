// Tells the agent the signal and the stack that the executor dies with.
#pragma once

#include "base/macros.h"

void crash_catch(void);
// Aborts, with words that follow "crashed with SIGABRT".
_Noreturn void crash_abort(const char *format, ...) PRINTF_LIKE(1);
