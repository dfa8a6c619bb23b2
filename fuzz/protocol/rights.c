#include "fuzz/protocol/rights.h"

#include "fuzz/protocol/plugin.h"
#include <string.h>

#pragma weak plugin_rights

extern const struct sonde_backend sonde_backend;

// The first row that fits counts, and one with no method is for the rest of its service.
static const struct {
  const char *service, *method;
  uint32_t rights;
} rows[] = {
    {"agent", "FindRuntime", SONDE_RIGHT_PROFILE},
    {"agent", NULL, SONDE_RIGHT_STATUS},
    {"launcher", NULL, SONDE_RIGHT_EXECUTE},
    {"symbols", NULL, SONDE_RIGHT_PROFILE},
    {"sampler", NULL, SONDE_RIGHT_PROFILE},
    {"interrupter", NULL, SONDE_RIGHT_PROFILE | SONDE_RIGHT_DEBUG},
    {"perftool", NULL, SONDE_RIGHT_PROFILE},
    {"trace", NULL, SONDE_RIGHT_TRACE},
    {"gator", NULL, SONDE_RIGHT_TRACE},
    {"debug", "Launch", SONDE_RIGHT_DEBUG | SONDE_RIGHT_EXECUTE},
    {"debug", NULL, SONDE_RIGHT_DEBUG},
    {"jit", NULL, SONDE_RIGHT_EXECUTE},
    {"probe", NULL, SONDE_RIGHT_PROFILE | SONDE_RIGHT_PROBE},
    {"recorder", "List", SONDE_RIGHT_STATUS},
    {"recorder", NULL, SONDE_RIGHT_PROFILE},
};

static uint32_t rights_expected(const struct sonde_backend *backend,
                                const struct sonde_method *method) {
  if (backend == &sonde_backend && plugin_rights)
    return method->rights | plugin_rights(method->name);
  for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
    if (strcmp(rows[i].service, backend->name) == 0 &&
        (!rows[i].method || strcmp(rows[i].method, method->name) == 0))
      return method->rights | rows[i].rights;
  return method->rights;
}

uint32_t rights_lacking(const struct sonde_backend *backend, const struct sonde_method *method,
                        uint32_t held) {
  if (held & SONDE_RIGHT_DEBUG)
    held |= SONDE_RIGHT_PROBE;
  return rights_expected(backend, method) & ~held;
}
