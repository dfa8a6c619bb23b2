// The agent service's FindRuntime: which language runtime a process has, for `sonde doctor`.
#pragma once

#include "sonde/backend.h"

void runtime_query_start(const struct sonde_host *host, struct sonde_call *call, uint32_t pid);
