// Ctrl-C, SIGTERM and SIGHUP as a request to finish in order.
#pragma once

#include "base/macros.h"
#include <signal.h>

struct interrupts {
  int fd;                              // readable from the first signal on
  volatile sig_atomic_t signal;        // the first one, or 0
  volatile sig_atomic_t from_terminal; // so the whole foreground group has had it
  volatile sig_atomic_t insisted;      // how many more came a while later: stop waiting
};

// Installs the handlers on the first call. Fork any command that should not inherit them before.
const struct interrupts *interrupts_catch(void);
