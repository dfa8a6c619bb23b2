// The rights that each method must ask for, written down apart from the agent's own tables.
#pragma once

#include "sonde/backend.h"

uint32_t rights_expected(const struct sonde_backend *backend, const struct sonde_method *method);
