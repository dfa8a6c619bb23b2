// Loads the program of memory mode.
#pragma once

#include "backends/probe/session.h"

enum {
  HEAP_FD_INTERVAL = PROBE_FD_MODE
};

helper_procedure heap_load;
