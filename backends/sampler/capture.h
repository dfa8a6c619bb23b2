// One profile, from its request to its totals.
#pragma once

#include "proto/profile.pb.h"
#include "sonde/backend.h"

// Completes the call, and frees itself when it has.
void capture_start(const struct sonde_host *host, struct sonde_call *call,
                   const sonde_ProfileRequest *request);
