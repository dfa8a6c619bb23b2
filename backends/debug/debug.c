#include "backends/debug/debug.h"

#include "backends/debug/eligibility.h"
#include "backends/debug/relay.h"
#include "backends/debug/stacks.h"
#include "backends/debug/tracer.h"
#include "base/text.h"
#include "process/procfs.h"
#include <linux/capability.h>

_Static_assert(pb_arraysize(sonde_DebugContexts, contexts) == LIMIT_DEBUG_PROCESSES, "schema");

TRACER_DEFINE(TRACER_NAME, debug_tracer)

static const struct sonde_host *host;

static int debug_init(const struct sonde_host *given) {
  host = given;
  relay_init(given);
  return 0;
}

static void debug_probe(struct sonde_probe *probe) {
  long scope = proc_sysctl("kernel/yama/ptrace_scope", 0);
  bool is_privileged = proc_has_capability(CAP_SYS_PTRACE) && scope < 3;
  const char *cure = scope < 3 ? "run the agent as root, or give it CAP_SYS_PTRACE"
                               : "kernel.yama.ptrace_scope is 3, which only a reboot undoes";
  const struct {
    const char *subject;
    bool works;
  } findings[] = {
      {"debugging programs that sonde starts", is_privileged || scope < 2},
      {"debugging your own running processes", is_privileged || scope < 1},
      {"debugging other users' processes", is_privileged},
  };
  for (size_t i = 0; i < ARRAY_SIZE(findings); i++)
    host->report(probe, findings[i].subject, findings[i].works, findings[i].works ? "" : cure);
}

static const struct sonde_method *method_find(sonde_DebugMethod id) {
  const struct sonde_method *method = debug_backend.methods;
  while (method->id != id)
    method++;
  return method;
}

static void attach(struct sonde_call *call, const void *message) {
  sonde_DebugAttach request = *(const sonde_DebugAttach *)message;
  struct error error;
  int result = eligibility_find_process(request.pid, &request.pid, &error);
  if (result < 0 || (result = eligibility_check(request.pid, &error)) < 0)
    host->fail(call, result, "%s", error.message);
  else
    relay_attach(call, method_find(sonde_DebugMethod_DEBUG_ATTACH), &request, request.pid, NULL);
}

static void launch(struct sonde_call *call, const void *message) {
  const sonde_DebugLaunch_arguments_t *packed = &((const sonde_DebugLaunch *)message)->arguments;
  const char *name = (const char *)packed->bytes;
  if (!packed->size || !name[0] || name[packed->size - 1])
    host->fail(call, -EINVAL, "a command needs a name, and a NUL after each argument");
  else
    relay_attach(call, method_find(sonde_DebugMethod_DEBUG_LAUNCH), message, 0, name);
}

static void stacks(struct sonde_call *call, const void *request) {
  stacks_start(host, call, request);
}

static void get_status(struct sonde_call *call, const void *request UNUSED) {
  sonde_DebugStatus status;
  relay_status(&status);
  host->reply(call, &status);
}

static void list_contexts(struct sonde_call *call, const void *request UNUSED) {
  sonde_DebugContexts reply;
  relay_contexts(&reply);
  for (size_t i = 0; i < reply.contexts_count; i++) {
    sonde_DebugContext *context = &reply.contexts[i];
    proc_comm_read(context->pid, context->name, sizeof context->name);
    text_make_printable(context->name);
  }
  host->reply(call, &reply);
}

#define DEFINE_HANDLER(method, number, request, reply, method_flags, task)                         \
  static void relay_##task(struct sonde_call *call, const void *message) {                         \
    relay_request(call, method_find(sonde_DebugMethod_DEBUG_##number), message,                    \
                  ((const sonde_Debug##request *)message)->pid);                                   \
  }

#define DEFINE_METHOD(method, number, request, reply, method_flags, task)                          \
  {.name = #method,                                                                                \
   .id = sonde_DebugMethod_DEBUG_##number,                                                         \
   .flags = (method_flags),                                                                        \
   .rights = SONDE_RIGHT_DEBUG,                                                                    \
   SONDE_REQUEST(sonde_Debug##request),                                                            \
   .reply_type = (reply),                                                                          \
   .handle = relay_##task},

QUEUED_METHODS(DEFINE_HANDLER)

static const struct sonde_method methods[] = {{.name = "Attach",
                                               .id = sonde_DebugMethod_DEBUG_ATTACH,
                                               .flags = SONDE_METHOD_STREAM,
                                               .rights = SONDE_RIGHT_DEBUG,
                                               SONDE_REQUEST(sonde_DebugAttach),
                                               .reply_type = sonde_DebugContext_fields,
                                               .end_type = sonde_DebugEnd_fields,
                                               .handle = attach},
                                              {.name = "Launch",
                                               .id = sonde_DebugMethod_DEBUG_LAUNCH,
                                               .flags = SONDE_METHOD_STREAM,
                                               .rights = SONDE_RIGHT_DEBUG | SONDE_RIGHT_EXECUTE,
                                               SONDE_REQUEST(sonde_DebugLaunch),
                                               .reply_type = sonde_DebugContext_fields,
                                               .end_type = sonde_DebugEnd_fields,
                                               .handle = launch},
                                              {.name = "Stacks",
                                               .id = sonde_DebugMethod_DEBUG_STACKS,
                                               .flags = SONDE_METHOD_STREAM,
                                               .rights = SONDE_RIGHT_DEBUG,
                                               SONDE_REQUEST(sonde_DebugStacks),
                                               .reply_type = sonde_ProfileStarted_fields,
                                               .end_type = sonde_ProfileTotals_fields,
                                               .handle = stacks},
                                              {.name = "GetStatus",
                                               .id = sonde_DebugMethod_DEBUG_GET_STATUS,
                                               .rights = SONDE_RIGHT_DEBUG,
                                               .reply_type = sonde_DebugStatus_fields,
                                               .handle = get_status},
                                              {.name = "ListContexts",
                                               .id = sonde_DebugMethod_DEBUG_LIST_CONTEXTS,
                                               .rights = SONDE_RIGHT_DEBUG,
                                               .reply_type = sonde_DebugContexts_fields,
                                               .handle = list_contexts},
                                              QUEUED_METHODS(DEFINE_METHOD)};

const struct sonde_backend debug_backend = {
    SONDE_BACKEND_HEADER, .name = "debug",      .version = 1,           SONDE_METHODS(methods),
    .init = debug_init,   .probe = debug_probe, .deinit = relay_deinit,
};
