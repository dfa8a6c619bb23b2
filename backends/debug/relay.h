// The agent's side of debugging: a tracer for each process, and the calls that are relayed to it.
#pragma once

#include "backends/debug/messages.h"
#include "sonde/backend.h"

// Limit: processes debugged at once. Past it: refused.
#define LIMIT_DEBUG_PROCESSES 64U

void relay_init(const struct sonde_host *given);
// The tracers that are left finish by themselves.
void relay_deinit(void);

// Both complete the call, now or later.
// Attaches to `pid`, or else launches `program`.
void relay_attach(struct sonde_call *call, const struct sonde_method *method, const void *request,
                  uint32_t pid, const char *program);
void relay_request(struct sonde_call *call, const struct sonde_method *method, const void *request,
                   uint32_t pid);

void relay_status(sonde_DebugStatus *status);
// Without their names.
void relay_contexts(sonde_DebugContexts *contexts);
