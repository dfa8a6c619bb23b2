// The "jit" service: runs a client's machine code in a confined executor process.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend jit_backend;
