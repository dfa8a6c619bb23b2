// The list of processes. Helpers read it, since a process can keep its reader waiting.
#pragma once

#include "sonde/backend.h"

// Completes the call.
void process_list_start(const struct sonde_host *host, struct sonde_call *call);
