// The limits of captures from a driver's buffer.
#pragma once

#include "base/macros.h"

#define LIMIT_DRIVER_CAPTURES 16U               // trace and gator captures at once
#define LIMIT_DRIVER_FIFO_MIN_BYTES (128 * KIB) // the smallest FIFO: room for two reads
#define LIMIT_DRIVER_FIFO_BYTES (256 * MIB)     // the largest FIFO
#define LIMIT_DRIVER_PREAMBLE_BYTES (32 * MIB)  // formats and names, ahead of the data
#define LIMIT_DRIVER_FLUSH_MIN_MS 1U            // the shortest flush interval
#define LIMIT_DRIVER_FLUSH_MS 10000U            // the longest flush interval
#define LIMIT_DRIVER_SILENCE_MS 15000U          // for a driver to make progress once told to stop
