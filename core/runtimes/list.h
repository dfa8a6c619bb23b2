// The runtimes that the agent knows.
#pragma once

#include "runtimes/runtime.h"

// NULL for RUNTIME_NONE.
const struct runtime *runtime_of_kind(enum runtime_kind kind);
