#include "session/registry.h"

#include "proto/session.pb.h"
#include <assert.h>
#include <errno.h>

static int backend_check(const struct sonde_backend *backend, struct error *error) {
  if (backend->abi_version != SONDE_BACKEND_ABI_VERSION || backend->size < sizeof *backend)
    return ERROR(error, -EINVAL,
                 "the backend has ABI version %u (size %u) and this agent has %u (size %zu); "
                 "rebuild it against this agent's headers",
                 backend->abi_version, backend->size, SONDE_BACKEND_ABI_VERSION, sizeof *backend);
  size_t name_limit = pb_membersize(sonde_Service, name) - 1;
  if (!backend->name || !backend->name[0] || strlen(backend->name) > name_limit)
    return ERROR(error, -EINVAL, "a backend needs a name of 1 to %zu bytes", name_limit);
  for (uint32_t i = 0; i < backend->method_count; i++) {
    const struct sonde_method *method = &backend->methods[i];
    if (!method->name || !method->handle || !method->rights ||
        (method->request_type && !method->request_size) ||
        backend_method(backend, method->id) != method)
      return ERROR(error, -EINVAL,
                   "method %u of the backend '%s' needs a name, a handler, a right, its "
                   "request's size and a number of its own",
                   method->id, backend->name);
  }
  return 0;
}

int registry_add(struct registry *registry, const struct sonde_backend *backend,
                 const struct sonde_host *host, struct error *error) {
  int result = backend_check(backend, error);
  if (result < 0)
    return result;
  if (registry->count == LIMIT_SERVICES)
    return ERROR(error, -ENOSPC, "an agent can have at most %u backends", LIMIT_SERVICES);
  for (size_t i = 0; i < registry->count; i++)
    if (strcmp(registry->backends[i]->name, backend->name) == 0)
      return ERROR(error, -EEXIST, "two backends are named '%s'", backend->name);
  result = backend->init ? backend->init(host) : 0;
  if (result < 0)
    return ERROR(error, result, "the backend '%s' failed to start: %s", backend->name,
                 strerror(-result));
  registry->backends[registry->count++] = backend;
  return 0;
}

void registry_deinit(struct registry *registry) {
  while (registry->count) {
    const struct sonde_backend *backend = registry->backends[--registry->count];
    if (backend->deinit)
      backend->deinit();
  }
}

uint16_t registry_service_id(const struct registry *registry, const struct sonde_backend *backend) {
  size_t index = 0;
  while (index < registry->count && registry->backends[index] != backend)
    index++;
  assert(index < registry->count);
  return (uint16_t)(index + 1);
}

const struct sonde_backend *registry_backend(const struct registry *registry, uint16_t service_id) {
  return service_id && service_id <= registry->count ? registry->backends[service_id - 1] : NULL;
}

const struct sonde_method *backend_method(const struct sonde_backend *backend, uint16_t method_id) {
  for (uint32_t i = 0; i < backend->method_count; i++)
    if (backend->methods[i].id == method_id)
      return &backend->methods[i];
  return NULL;
}
