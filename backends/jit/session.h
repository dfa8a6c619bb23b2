// The life of a JIT session: the executor's start, standard streams, limits and end.
#pragma once

#include "backends/jit/control.h"

void jit_session_open(struct sonde_call *call, const void *request);
