// Streams a description of each recorder.
#pragma once

#include "sonde/backend.h"

// Completes the call.
void listing_start(const struct sonde_host *host, struct sonde_call *call);
