// The agent's real method tables behind the real dispatch, under every set of rights, which no
// listener can give. Only the hooks and handlers are replaced, so that nothing is really done.
#include "backends/recorder/service.h"
#include "daemon/backends.h"
#include "proto/frame.h"
#include "proto/rights.h"
#include "proto/session.pb.h"
#include "session/session.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <stdio.h>

enum {
  MOST_METHODS = 64
};

static struct registry registry;
static const struct sonde_host *host;
static unsigned handled;

static void count_call(struct sonde_call *call, const void *request UNUSED) {
  handled++;
  host->fail(call, -ECANCELED, "handled");
}

int __real_registry_add(struct registry *into, const struct sonde_backend *backend,
                        const struct sonde_host *given, struct error *error);

int __wrap_registry_add(struct registry *into, const struct sonde_backend *backend,
                        const struct sonde_host *given, struct error *error) {
  static struct sonde_backend copies[LIMIT_SERVICES];
  static struct sonde_method tables[LIMIT_SERVICES][MOST_METHODS];
  cr_assert_leq(backend->method_count, MOST_METHODS);
  struct sonde_method *methods = tables[into->count];
  for (size_t i = 0; i < backend->method_count; i++) {
    methods[i] = backend->methods[i];
    methods[i].handle = count_call;
  }
  copies[into->count] = (struct sonde_backend){SONDE_BACKEND_HEADER, backend->name,
                                               backend->version, backend->method_count, methods};
  host = given;
  return __real_registry_add(into, &copies[into->count], given, error);
}

int __wrap_recorder_service_configure(const struct recorder_service_settings *settings UNUSED,
                                      struct error *error UNUSED) {
  return 0;
}

static uint32_t rights_in_table(const char *service, const struct sonde_method *method) {
  FILE *table = fopen(RIGHTS_TABLE, "r");
  cr_assert(table);
  uint32_t rights = 0;
  struct error error;
  char line[128], wanted[128];
  int length =
      snprintf(wanted, sizeof wanted, "%-12s %2u %-20s ", service, method->id, method->name);
  while (fgets(line, sizeof line, table))
    if (strncmp(line, wanted, (size_t)length) == 0)
      cr_assert_eq(rights_parse(line + length, &rights, &error), 0, "%s", error.message);
  fclose(table);
  cr_assert(rights, RIGHTS_TABLE " needs a row: %sRIGHTS", wanted);
  return rights;
}

// Returns the reply's status.
static unsigned ask(struct sonde_session *session, struct frame request, const pb_msgdesc_t *type,
                    const void *message) {
  AUTO_BUFFER struct buffer in = {0};
  AUTO_BUFFER struct buffer out = {0};
  request.kind = FRAME_REQUEST;
  request.id = 1;
  frame_append_message(&in, request, type, message);
  session_receive(session, in.data, in.size);
  cr_assert_eq(session_step(session), SESSION_STEPPED);
  session_take_output(session, &out);
  struct frame reply;
  cr_assert_eq(frame_parse(out.data, out.size, LIMIT_FRAME_BODY_BYTES, &reply), 1);
  return reply.status;
}

static void try_method(uint16_t service, const struct sonde_method *method) {
  const char *name = registry_backend(&registry, service)->name;
  uint32_t needed = rights_in_table(name, method);
  for (uint32_t rights = 0; rights <= RIGHTS_ALL; rights++) {
    struct sonde_session *session = session_new(&(struct session_options){&registry, "", rights});
    cr_assert_eq(ask(session, (struct frame){.method = sonde_SessionMethod_SESSION_HELLO},
                     sonde_HelloRequest_fields, &(sonde_HelloRequest){1, 1}),
                 sonde_Status_OK);
    handled = 0;
    uint32_t held = rights | (rights & SONDE_RIGHT_DEBUG ? SONDE_RIGHT_PROBE : 0U);
    bool is_allowed = (held & needed) == needed;
    unsigned status =
        ask(session, (struct frame){.service = service, .method = method->id}, NULL, NULL);
    cr_assert(handled == is_allowed &&
                  status == (is_allowed ? sonde_Status_CANCELLED : sonde_Status_DENIED),
              "%s.%s with the rights %#x: status %u", name, method->name, rights, status);
    session_free(session);
  }
}

Test(rights, a_handler_runs_only_with_every_right_of_its_row) {
  static const struct agent_options every_backend;
  // Calls that need debug or execute are logged.
  cr_assert(freopen("/dev/null", "w", stderr));
  struct error error;
  cr_assert_eq(backends_register(&registry, &every_backend, &error), 0, "%s", error.message);
  cr_assert_gt(registry.count, 0);
  for (size_t i = 0; i < registry.count; i++)
    for (size_t j = 0; j < registry.backends[i]->method_count; j++)
      try_method((uint16_t)(i + 1), &registry.backends[i]->methods[j]);
}
