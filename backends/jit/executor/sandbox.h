// The executor's confinement, which it enters before it reads any request.
#pragma once

#include "backends/jit/channel.h"
#include "base/error.h"

// After a failure the process must exit.
int sandbox_enter(const struct executor_settings *settings, bool *has_landlock,
                  struct error *error);
