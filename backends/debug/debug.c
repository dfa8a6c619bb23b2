#include "backends/debug/debug.h"

#include "backends/debug/attach.h"
#include "backends/debug/breakpoints.h"
#include "backends/debug/launch.h"
#include "backends/debug/requests.h"
#include "backends/debug/stops.h"
#include "backends/debug/strays.h"
#include <linux/capability.h>

_Static_assert(pb_arraysize(sonde_DebugContexts, contexts) == LIMIT_DEBUG_PROCESSES, "schema");

const struct sonde_host *debug_host;

static int debug_init(const struct sonde_host *given) {
  debug_host = given;
  return strays_init(given);
}

// What is left waits for a thread that is blocked in the kernel, which our exit lets go.
static void debug_deinit(void) {
  for (EACH(struct debuggee, debuggee, debuggee_list()))
    debuggee_free(debuggee);
  launched_free_all();
  strays_deinit();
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
    debug_host->report(probe, findings[i].subject, findings[i].works,
                       findings[i].works ? "" : cure);
}

static void attach(struct sonde_call *call, const void *request) {
  attach_begin(call, request);
}

static void get_status(struct sonde_call *call, const void *request UNUSED) {
  sonde_DebugStatus status = {.stops = stops_count(), .missed_events = watchers_missed_events()};
  for (EACH(struct debuggee, debuggee, debuggee_list())) {
    status.contexts++;
    status.invocations += debuggee->thread_count;
    status.breakpoints += debuggee->breakpoint_count;
  }
  debug_host->reply(call, &status);
}

static void list_contexts(struct sonde_call *call, const void *request UNUSED) {
  sonde_DebugContexts reply = {0};
  for (EACH(struct debuggee, debuggee, debuggee_list()))
    if (debuggee->phase == DEBUGGEE_ATTACHED)
      debuggee_describe(debuggee, &reply.contexts[reply.contexts_count++]);
  debug_host->reply(call, &reply);
}

// The methods that wait their turn on one process: name, id, request, reply, flags and task.
#define QUEUED_METHODS(METHOD)                                                                     \
  METHOD(Detach, DETACH, Process, NULL, 0, control_detach)                                         \
  METHOD(MakeReady, MAKE_READY, Process, NULL, 0, control_make_ready)                              \
  METHOD(GetModule, GET_MODULE, ModuleQuery, sonde_DebugModulePage_fields, 0, inspect_module)      \
  METHOD(GetFunction, GET_FUNCTION, FunctionQuery, sonde_DebugFunctionCode_fields, 0,              \
         inspect_function)                                                                         \
  METHOD(ListInvocations, LIST_INVOCATIONS, InvocationQuery, NULL, SONDE_METHOD_STREAM,            \
         inspect_invocations)                                                                      \
  METHOD(Suspend, SUSPEND, Threads, NULL, 0, control_suspend)                                      \
  METHOD(Resume, RESUME, Threads, NULL, 0, control_resume)                                         \
  METHOD(Step, STEP, Step, NULL, 0, control_step)                                                  \
  METHOD(GetLocal, GET_LOCAL, Local, sonde_DebugValue_fields, 0, locals_get)                       \
  METHOD(SetLocal, SET_LOCAL, Local, NULL, 0, locals_set)                                          \
  METHOD(ListBreakpoints, LIST_BREAKPOINTS, Process, NULL, SONDE_METHOD_STREAM,                    \
         breakpoints_list_task)                                                                    \
  METHOD(AddBreakpoint, ADD_BREAKPOINT, Breakpoint, sonde_DebugBreakpoint_fields, 0,               \
         breakpoints_add_task)                                                                     \
  METHOD(RemoveBreakpoint, REMOVE_BREAKPOINT, Breakpoint, NULL, 0, breakpoints_remove_task)        \
  METHOD(SendSignal, SEND_SIGNAL, Signal, NULL, 0, control_send_signal)                            \
  METHOD(SetStopSignals, SET_STOP_SIGNALS, StopSignals, NULL, 0, control_set_stop_signals)

#define DEFINE_HANDLER(method, number, request, reply, method_flags, task)                         \
  static void queue_##task(struct sonde_call *call, const void *message) {                         \
    _Static_assert(offsetof(sonde_Debug##request, pid) == 0, "schema");                            \
    debuggee_queue(call, message, sizeof(sonde_Debug##request), task);                             \
  }

#define DEFINE_METHOD(method, number, request, reply, method_flags, task)                          \
  {.name = #method,                                                                                \
   .id = sonde_DebugMethod_DEBUG_##number,                                                         \
   .flags = (method_flags),                                                                        \
   .rights = SONDE_RIGHT_DEBUG,                                                                    \
   SONDE_REQUEST(sonde_Debug##request),                                                            \
   .reply_type = (reply),                                                                          \
   .handle = queue_##task},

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
                                               .handle = launch_handle},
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
    .init = debug_init,   .probe = debug_probe, .deinit = debug_deinit,
};
