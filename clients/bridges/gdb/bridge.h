// GDB's remote protocol, in all-stop mode, translated into the debug service.
#pragma once

#include "debug/debugger.h"

// Serves gdb until it closes its end. The debugger must have every thread suspended, stop at each
// exec and stop for every signal. A failure is explained in its error.
int gdb_serve(struct debugger *debugger, int input_fd, int output_fd);
