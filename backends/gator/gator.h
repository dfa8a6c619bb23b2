// The "gator" service: the buffer of Arm's legacy gator driver. See proto/gator.proto.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend gator_backend;
