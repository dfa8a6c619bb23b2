#include "debug/debugger.h"

#include "base/array.h"
#include "base/file.h"
#include "debug/choice.h"
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <sys/prctl.h>

enum {
  POLL_MS = 1000
};

static const struct {
  const pb_msgdesc_t *request, *reply;
} schemas[] = {
    [sonde_DebugMethod_DEBUG_DETACH] = {sonde_DebugProcess_fields},
    [sonde_DebugMethod_DEBUG_MAKE_READY] = {sonde_DebugProcess_fields},
    [sonde_DebugMethod_DEBUG_GET_MODULE] = {sonde_DebugModuleQuery_fields,
                                            sonde_DebugModulePage_fields},
    [sonde_DebugMethod_DEBUG_LIST_INVOCATIONS] = {sonde_DebugInvocationQuery_fields},
    [sonde_DebugMethod_DEBUG_SUSPEND] = {sonde_DebugThreads_fields},
    [sonde_DebugMethod_DEBUG_RESUME] = {sonde_DebugThreads_fields},
    [sonde_DebugMethod_DEBUG_STEP] = {sonde_DebugStep_fields},
    [sonde_DebugMethod_DEBUG_GET_LOCAL] = {sonde_DebugLocal_fields, sonde_DebugValue_fields},
    [sonde_DebugMethod_DEBUG_SET_LOCAL] = {sonde_DebugLocal_fields},
    [sonde_DebugMethod_DEBUG_LIST_BREAKPOINTS] = {sonde_DebugProcess_fields},
    [sonde_DebugMethod_DEBUG_ADD_BREAKPOINT] = {sonde_DebugBreakpoint_fields,
                                                sonde_DebugBreakpoint_fields},
    [sonde_DebugMethod_DEBUG_REMOVE_BREAKPOINT] = {sonde_DebugBreakpoint_fields},
    [sonde_DebugMethod_DEBUG_SEND_SIGNAL] = {sonde_DebugSignal_fields},
    [sonde_DebugMethod_DEBUG_SET_STOP_SIGNALS] = {sonde_DebugStopSignals_fields},
};

static int bytes_received(void *context, const uint8_t *data, size_t size) {
  struct buffer *bytes = context;
  buffer_append(bytes, data, size);
  return bytes->failed ? -ENOMEM : 0;
}

static int call_make(struct debugger *debugger, sonde_DebugMethod method, void *request,
                     void *reply, struct buffer *stream) {
  *(uint32_t *)request = debugger->pid;
  struct client_call call = {.service = "debug",
                             .method = (uint16_t)method,
                             .request_type = schemas[method].request,
                             .request = request,
                             .reply_type = schemas[method].reply,
                             .reply = reply,
                             .received = stream ? bytes_received : NULL,
                             .context = stream};
  if (client_call(debugger->client, &call) < 0)
    debugger->error = call.error;
  return call.result;
}

int debugger_call(struct debugger *debugger, sonde_DebugMethod method, void *request, void *reply) {
  return call_make(debugger, method, request, reply, NULL);
}

int debugger_list(struct debugger *debugger, sonde_DebugMethod method, void *request,
                  record_handler *handler, void *context) {
  AUTO_BUFFER struct buffer records = {0};
  AUTO_BUFFER struct buffer pending = {0};
  int result = call_make(debugger, method, request, NULL, &records);
  if (result == 0 && (result = record_feed(&pending, records.data, records.size, handler, context)))
    return ERROR(&debugger->error, result, "cannot read the agent's list: %s", strerror(-result));
  return result;
}

static struct debug_module *module_add(struct debugger *debugger,
                                       const sonde_DebugModule *described) {
  if (ARRAY_RESERVE(debugger->modules, debugger->module_capacity, debugger->module_count + 1) < 0)
    return NULL;
  struct debug_module *module = debug_module_new(debugger->client, described, debugger->symbols);
  if (module)
    debugger->modules[debugger->module_count++] = module;
  return module;
}

static void module_note(struct debugger *debugger, const sonde_DebugModule *described,
                        bool is_loaded) {
  struct debug_module *module = NULL;
  for (size_t i = 0; i < debugger->module_count; i++) {
    struct debug_module *known = debugger->modules[i];
    if (known->described.file.id == described->file.id &&
        (!known->is_loaded || known->described.bias == described->bias))
      module = known;
  }
  if (!module && !(module = module_add(debugger, described)))
    return;
  module->is_loaded = is_loaded;
  module->described.bias = described->bias;
  module->described.code_start = described->code_start;
  module->described.code_end = described->code_end;
  module->described.is_program = described->is_program;
}

static void thread_note(struct debugger *debugger, uint32_t tid, bool exists) {
  for (size_t i = 0; !exists && i < debugger->tid_count; i++)
    if (debugger->tids[i] == tid)
      debugger->tids[i] = debugger->tids[--debugger->tid_count];
  if (exists && ARRAY_RESERVE(debugger->tids, debugger->tid_capacity, debugger->tid_count + 1) == 0)
    debugger->tids[debugger->tid_count++] = tid;
}

static bool event_decode(struct debugger *debugger, struct cursor payload,
                         struct debug_event *event) {
  switch (event->type) {
  case sonde_DebugRecord_DEBUG_RECORD_MODULE_LOADED:
  case sonde_DebugRecord_DEBUG_RECORD_MODULE_UNLOADED:
    if (!record_decode(payload, sonde_DebugModule_fields, &event->module))
      return false;
    module_note(debugger, &event->module,
                event->type == sonde_DebugRecord_DEBUG_RECORD_MODULE_LOADED);
    return true;
  case sonde_DebugRecord_DEBUG_RECORD_INVOCATION_REGISTERED:
  case sonde_DebugRecord_DEBUG_RECORD_INVOCATION_UNREGISTERED:
    if (!record_decode(payload, sonde_DebugInvocation_fields, &event->invocation))
      return false;
    thread_note(debugger, event->invocation.tid,
                event->type == sonde_DebugRecord_DEBUG_RECORD_INVOCATION_REGISTERED);
    return true;
  case sonde_DebugRecord_DEBUG_RECORD_BREAKPOINT_RESOLVED:
    return record_decode(payload, sonde_DebugBreakpoint_fields, &event->breakpoint);
  case sonde_DebugRecord_DEBUG_RECORD_STOPPED:
    return record_decode(payload, sonde_DebugStop_fields, &event->stop);
  case sonde_DebugRecord_DEBUG_RECORD_MISSED:
    return record_decode(payload, sonde_DebugMissed_fields, &event->missed);
  case sonde_DebugRecord_DEBUG_RECORD_OUTPUT:
    file_write_all(STDOUT_FILENO, payload.at, cursor_left(&payload));
    return true;
  default:
    return true;
  }
}

bool debugger_next_event(struct debugger *debugger, struct debug_event *event) {
  struct buffer *events = &debugger->events;
  struct cursor bytes = cursor_make(events->data, events->size);
  uint64_t type = cursor_varint(&bytes);
  struct cursor payload = cursor_slice(&bytes, cursor_varint(&bytes));
  if (payload.failed) {
    debugger->is_over = debugger->call.is_done;
    if (debugger->is_over && debugger->call.result < 0)
      debugger->error = debugger->call.error;
    return false;
  }
  event->type = (sonde_DebugRecord)MIN(type, _sonde_DebugRecord_ARRAYSIZE);
  bool is_valid = event_decode(debugger, payload, event);
  buffer_consume(events, events->size - cursor_left(&bytes));
  if (!is_valid)
    client_give_up(debugger->client, "the agent sent a malformed event");
  return is_valid;
}

void debugger_poll(struct debugger *debugger, struct pollfd *other, int timeout_ms) {
  if (!debugger->call.is_done)
    client_poll(debugger->client, other, other != NULL, timeout_ms);
}

static void event_await(struct debugger *debugger, struct debug_event *event) {
  event->type = sonde_DebugRecord_DEBUG_RECORD_NONE;
  while (!debugger_next_event(debugger, event) && !debugger->is_over)
    debugger_poll(debugger, NULL, POLL_MS);
}

static int stream_open(struct debugger *debugger, sonde_DebugMethod method,
                       const pb_msgdesc_t *type, const void *request) {
  debugger->call = (struct client_call){.service = "debug",
                                        .method = (uint16_t)method,
                                        .request_type = type,
                                        .request = request,
                                        .reply_type = sonde_DebugContext_fields,
                                        .reply = &debugger->context,
                                        .end_type = sonde_DebugEnd_fields,
                                        .end = &debugger->end,
                                        .received = bytes_received,
                                        .context = &debugger->events};
  client_start(debugger->client, &debugger->call);
  debugger->call.request = NULL;
  int result = client_wait_for_reply(debugger->client, &debugger->call);
  debugger->error = debugger->call.error;
  debugger->pid = result < 0 ? 0 : debugger->context.pid;
  return result;
}

static int ended_early(struct debugger *debugger) {
  return debugger->call.result < 0
             ? debugger->call.result
             : ERROR(&debugger->error, -ESRCH, "process %u has exited", debugger->pid);
}

int debugger_attach(struct debugger *debugger, uint32_t pid) {
  debugger->options.pid = pid;
  debugger->options.suspend = true;
  int result = stream_open(debugger, sonde_DebugMethod_DEBUG_ATTACH, sonde_DebugAttach_fields,
                           &debugger->options);
  struct debug_event event;
  while (result == 0 && debugger->tid_count < debugger->context.invocations) {
    event_await(debugger, &event);
    if (debugger->is_over)
      return ended_early(debugger);
  }
  if (result < 0 || debugger->is_launched)
    return result;
  return debugger_call(debugger, sonde_DebugMethod_DEBUG_MAKE_READY, &(sonde_DebugProcess){0},
                       NULL);
}

// Under Yama only an ancestor may trace, unless told otherwise, and the agent is a sibling.
static void allow_sibling_tracer(void) {
  prctl(PR_SET_PTRACER, getppid());
}

static int launch_here(struct debugger *debugger, char *const *command) {
  pthread_atfork(NULL, NULL, allow_sibling_tracer);
  int result = launch_prepare(debugger->client, command, &debugger->launch, &debugger->error);
  debugger->options.at_exec = true;
  if (result == 0)
    result = debugger_attach(debugger, launch_pid(debugger->launch));
  if (result == 0 && (result = launch_release(debugger->launch, &debugger->error)) < 0)
    debugger->end = (sonde_DebugEnd){true, (uint32_t)launch_exit_status(debugger->launch)};
  return result;
}

static int launch_there(struct debugger *debugger, char *const *command) {
  debugger->options.suspend = true;
  sonde_DebugLaunch request = {.has_options = true, .options = debugger->options};
  for (size_t i = 0; command[i]; i++) {
    size_t size = strlen(command[i]) + 1;
    if (size > sizeof request.arguments.bytes - request.arguments.size)
      return ERROR(&debugger->error, -E2BIG,
                   "a command run through an agent can have at most %zu bytes; put it in a script",
                   sizeof request.arguments.bytes);
    memcpy(request.arguments.bytes + request.arguments.size, command[i], size);
    request.arguments.size += (pb_size_t)size;
  }
  return stream_open(debugger, sonde_DebugMethod_DEBUG_LAUNCH, sonde_DebugLaunch_fields, &request);
}

static int debugger_launch(struct debugger *debugger, char *const *command) {
  debugger->is_launched = true;
  int result = client_is_private(debugger->client) ? launch_here(debugger, command)
                                                   : launch_there(debugger, command);
  if (result < 0)
    return result;
  struct debug_event event;
  do
    event_await(debugger, &event);
  while (!debugger->is_over && event.type != sonde_DebugRecord_DEBUG_RECORD_STOPPED);
  if (debugger->is_over)
    return ended_early(debugger);
  return debugger_call(debugger, sonde_DebugMethod_DEBUG_MAKE_READY, &(sonde_DebugProcess){0},
                       NULL);
}

int debugger_start(struct debugger *debugger, sonde_Target *target, char *const *command) {
  const char *architecture = client_hello(debugger->client)->architecture;
  if (!(debugger->cpu = target_cpu_find(architecture)))
    return ERROR(&debugger->error, -ENOTSUP, "this client cannot debug a target whose CPU is %s",
                 architecture);
  if (command[0])
    return debugger_launch(debugger, command);
  int result = choice_resolve(debugger->client, target, &debugger->error);
  if (result == 0 && target->pids_count > 1)
    return ERROR(&debugger->error, -EINVAL,
                 "that is %u processes, among them %u and %u; choose one with -p",
                 target->pids_count, target->pids[0], target->pids[1]);
  return result < 0 ? result : debugger_attach(debugger, target->pids[0]);
}

static int end_await(struct debugger *debugger, int result) {
  struct debug_event event;
  // Exiting first is as good an end.
  while ((result == 0 || result == -ENOENT) && !debugger->is_over)
    event_await(debugger, &event);
  return debugger->is_over ? debugger->call.result : result;
}

int debugger_detach(struct debugger *debugger) {
  return end_await(debugger, debugger_call(debugger, sonde_DebugMethod_DEBUG_DETACH,
                                           &(sonde_DebugProcess){0}, NULL));
}

int debugger_kill(struct debugger *debugger) {
  return end_await(debugger, debugger_call(debugger, sonde_DebugMethod_DEBUG_SEND_SIGNAL,
                                           &(sonde_DebugSignal){.signal = SIGKILL}, NULL));
}

void debugger_free(struct debugger *debugger) {
  if (debugger->pid && !debugger->call.is_done)
    (debugger->is_launched ? debugger_kill : debugger_detach)(debugger);
  if (debugger->call.service)
    client_abandon(debugger->client, &debugger->call);
  if (debugger->launch && debugger->end.has_exited)
    launch_service(debugger->launch, POLLIN);
  launch_free(debugger->launch);
  for (size_t i = 0; i < debugger->module_count; i++)
    debug_module_free(debugger->modules[i]);
  free(debugger->modules);
  free(debugger->tids);
  buffer_free(&debugger->events);
}

int debugger_suspend(struct debugger *debugger) {
  return debugger_call(debugger, sonde_DebugMethod_DEBUG_SUSPEND, &(sonde_DebugThreads){0}, NULL);
}

static void local_request(struct local local, sonde_DebugLocal *request) {
  memset(request, 0, offsetof(sonde_DebugLocal, value.bytes));
  request->kind = local.kind;
  request->tid = local.tid;
  request->frame = local.frame;
  request->number = local.number;
  request->address = local.address;
}

static int local_get(struct debugger *debugger, struct local local, size_t size,
                     sonde_DebugValue *reply) {
  sonde_DebugLocal request;
  local_request(local, &request);
  request.size = (uint32_t)MIN(size, sizeof reply->value.bytes);
  return debugger_call(debugger, sonde_DebugMethod_DEBUG_GET_LOCAL, &request, reply);
}

ssize_t debugger_get(struct debugger *debugger, struct local local, void *out, size_t size) {
  sonde_DebugValue reply;
  int result = local_get(debugger, local, size, &reply);
  if (result < 0)
    return result;
  size = MIN(size, reply.value.size);
  memcpy(out, reply.value.bytes, size);
  return (ssize_t)size;
}

int debugger_set(struct debugger *debugger, struct local local, const void *data, size_t size) {
  int result = 0;
  sonde_DebugLocal request;
  for (size_t done = 0; result == 0 && done < size; done += request.value.size) {
    local_request(local, &request);
    request.address += done;
    request.value.size = (pb_size_t)MIN(size - done, sizeof request.value.bytes);
    memcpy(request.value.bytes, (const uint8_t *)data + done, request.value.size);
    result = debugger_call(debugger, sonde_DebugMethod_DEBUG_SET_LOCAL, &request, NULL);
  }
  return result;
}

int debugger_read(struct debugger *debugger, uint64_t address, void *out, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t got = debugger_get(debugger, (struct local){.address = address + done},
                               (uint8_t *)out + done, size - done);
    if (got <= 0)
      return got ? (int)got : ERROR(&debugger->error, -EFAULT, "cannot read 0x%" PRIx64, address);
    done += (size_t)got;
  }
  return 0;
}

int debugger_register(struct debugger *debugger, uint32_t tid, uint32_t frame, uint32_t number,
                      uint64_t *value) {
  *value = 0;
  struct local local = {sonde_DebugLocalKind_DEBUG_REGISTER, tid, frame, number};
  ssize_t got = debugger_get(debugger, local, value, sizeof *value);
  return (int)MIN(got, 0);
}

int debugger_frame_address(struct debugger *debugger, uint32_t tid, uint32_t frame, uint64_t *cfa) {
  sonde_DebugValue reply;
  int result =
      local_get(debugger, (struct local){sonde_DebugLocalKind_DEBUG_SLOT, tid, frame}, 0, &reply);
  *cfa = result < 0 ? 0 : reply.address;
  return result;
}

bool debugger_has_thread(const struct debugger *debugger, uint32_t tid) {
  for (size_t i = 0; i < debugger->tid_count; i++)
    if (debugger->tids[i] == tid)
      return true;
  return false;
}

struct debug_module *debugger_module(struct debugger *debugger, uint64_t id) {
  for (size_t i = 0; i < debugger->module_count; i++)
    if (debugger->modules[i]->described.file.id == id)
      return debugger->modules[i];
  sonde_DebugModulePage page;
  if (!id || id > UINT32_MAX ||
      debugger_call(debugger, sonde_DebugMethod_DEBUG_GET_MODULE,
                    &(sonde_DebugModuleQuery){.module = (uint32_t)id}, &page) < 0)
    return NULL;
  return module_add(debugger, &page.module);
}

struct debug_module *debugger_module_at(const struct debugger *debugger, uint64_t address) {
  for (size_t i = 0; i < debugger->module_count; i++) {
    struct debug_module *module = debugger->modules[i];
    if (module->is_loaded && address >= module->described.code_start &&
        address < module->described.code_end)
      return module;
  }
  return NULL;
}

struct debug_module *debugger_program(const struct debugger *debugger) {
  for (size_t i = 0; i < debugger->module_count; i++)
    if (debugger->modules[i]->is_loaded && debugger->modules[i]->described.is_program)
      return debugger->modules[i];
  return NULL;
}
