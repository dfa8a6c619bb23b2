// Finds the files for a module of a recorder's history, and lets a session read them.
#pragma once

#include "proto/recorder.pb.h"
#include "sonde/backend.h"

// Completes the call.
void lookup_start(const struct sonde_host *host, struct sonde_call *call,
                  const sonde_RecorderModule *request);
