// The limits of the gator service.
#pragma once

#include "base/macros.h"

#define LIMIT_GATOR_BUFFER_BYTES (256 * MIB) // the driver's buffer_size, which one read must hold
