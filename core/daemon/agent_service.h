// The "agent" service: counters, the process list and the backends' probes.
#pragma once

#include "session/registry.h"

extern const struct sonde_backend agent_backend;

void agent_service_set_registry(const struct registry *given);
void agent_service_report(struct sonde_probe *probe, const char *subject, bool works,
                          const char *detail);
