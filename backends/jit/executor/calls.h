// Running the client's code.
#pragma once

#include "base/error.h"

// Leaves this thread's innermost call at once, and fails it. A thread that the code started itself
// has no call to fail, so there the executor dies.
_Noreturn void calls_abandon(int result, const struct error *error);

// Whether this function, given by its first byte, is the one that calls client code.
bool calls_start_in(uint64_t function);
