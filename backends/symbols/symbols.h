// The "symbols" service: the bytes of the modules that were announced to a session.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend symbols_backend;
