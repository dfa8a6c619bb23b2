// The end of a session, for the programs that run one on a person's behalf.
#pragma once

#include "jit/jit.h"

// Terminates the session. If it had ended by itself, says why on standard error, with the stack,
// and returns the status that a shell would give for that. Otherwise returns `status`.
int jit_finish(struct sonde_jit *jit, int status);
