// Streams the segments of a recorder that have part of a window, from the disk and from memory.
#pragma once

#include "proto/recorder.pb.h"
#include "sonde/backend.h"

// Completes the call.
void dump_start(const struct sonde_host *host, struct sonde_call *call,
                const sonde_RecorderDump *request);
