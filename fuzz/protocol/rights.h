// The rights that each method must ask for, written down apart from the agent's own tables.
#pragma once

#include "sonde/backend.h"

// Those of them that a session with `held` lacks.
uint32_t rights_lacking(const struct sonde_backend *backend, const struct sonde_method *method,
                        uint32_t held);
