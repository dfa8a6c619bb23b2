// The backends of one agent. A service's number is its backend's position here, from 1.
#pragma once

#include "base/error.h"
#include "sonde/backend.h"

// Limit: backends, with plug-ins. Past it: the agent does not start.
#define LIMIT_SERVICES 24U

struct session_counters {
  uint64_t requests, requests_failed, events_dropped;
  uint32_t open_calls;
};

// Zeroed is empty.
struct registry {
  const struct sonde_backend *backends[LIMIT_SERVICES];
  size_t count;
  struct session_counters counters; // over all sessions
};

// Checks the descriptor and runs its init hook.
int registry_add(struct registry *registry, const struct sonde_backend *backend,
                 const struct sonde_host *host, struct error *error);
// Runs the exit hooks, last registered first.
void registry_deinit(struct registry *registry);

uint16_t registry_service_id(const struct registry *registry, const struct sonde_backend *backend);
// NULL for an unknown number.
const struct sonde_backend *registry_backend(const struct registry *registry, uint16_t service_id);
const struct sonde_method *backend_method(const struct sonde_backend *backend, uint16_t method_id);
