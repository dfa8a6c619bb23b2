// Loads the program that times calls. Its settings are a `struct latency_settings`.
#pragma once

#include "backends/probe/session.h"

enum {
  LATENCY_FD_COUNTS = PROBE_FD_MODE,
};

helper_procedure latency_load;
