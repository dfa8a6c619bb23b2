#include "backends/debug/tracer.h"

#include "backends/debug/attach.h"
#include "backends/debug/breakpoints.h"
#include "backends/debug/events.h"
#include "backends/debug/launched.h"
#include "backends/debug/messages.h"
#include "backends/debug/reconcile.h"
#include "backends/debug/requests.h"
#include "backends/debug/stops.h"
#include "backends/debug/tracer_host.h"
#include "backends/debug/untracked.h"
#include "backends/debug/watchdog.h"

static struct tracer_link *agent;

// Makes `call` a watcher of the process. If that fails, so does the call, and the result is NULL.
static struct watcher *watch(struct sonde_call *call, const sonde_DebugAttach *options) {
  struct error error;
  struct watcher *watcher = NULL;
  struct debuggee *debuggee = debuggee_current ? debuggee_current : debuggee_new(options->pid);
  int result = debuggee ? watcher_new(debuggee, call, options, &watcher, &error)
                        : ERROR(&error, -ENOMEM, "the agent ran out of memory");
  if (result < 0)
    debug_host->fail(call, result, "%s", error.message);
  else
    attach_begin(debuggee, options->at_exec);
  return watcher;
}

static void attach(struct sonde_call *call, const void *request) {
  watch(call, request);
}

static void launch(struct sonde_call *call, const void *message) {
  const sonde_DebugLaunch *request = message;
  struct launched *launched;
  int result = launched_new(&request->arguments, &launched);
  if (result < 0) {
    debug_host->fail(call, result, "cannot start a process: %s", strerror(-result));
    return;
  }
  sonde_DebugAttach options = request->options;
  options.pid = launched_pid(launched);
  options.at_exec = true;
  launched_assign(launched, watch(call, &options));
}

#define DEFINE_HANDLER(method, number, request, reply, method_flags, task)                         \
  static void queue_##task(struct sonde_call *call, const void *message) {                         \
    _Static_assert(offsetof(sonde_Debug##request, pid) == 0, "schema");                            \
    debuggee_queue(call, message, sizeof(sonde_Debug##request), task);                             \
  }

#define DEFINE_METHOD(method, number, request, reply, method_flags, task)                          \
  {.id = sonde_DebugMethod_DEBUG_##number,                                                         \
   .flags = (method_flags),                                                                        \
   SONDE_REQUEST(sonde_Debug##request),                                                            \
   .reply_type = (reply),                                                                          \
   .handle = queue_##task},

#define ATTACHING_METHOD(number, request, handler)                                                 \
  {                                                                                                \
    .id = sonde_DebugMethod_DEBUG_##number, .flags = SONDE_METHOD_STREAM,                          \
    SONDE_REQUEST(sonde_Debug##request), .reply_type = sonde_DebugContext_fields,                  \
    .end_type = sonde_DebugEnd_fields, .handle = (handler)                                         \
  }

QUEUED_METHODS(DEFINE_HANDLER)

static const struct sonde_method methods[] = {ATTACHING_METHOD(ATTACH, Attach, attach),
                                              ATTACHING_METHOD(LAUNCH, Launch, launch),
                                              QUEUED_METHODS(DEFINE_METHOD)};

static int tracer_start(struct tracer_link *link) {
  agent = link;
  debug_host = tracer_host_init(link, methods, ARRAY_SIZE(methods));
  return untracked_init(debug_host);
}

// The agent answers questions about all debugged processes from this, as a tracer may be held up.
static void summary_send(bool is_busy) {
  static uint8_t sent[sizeof(struct tracer_summary)];
  union {
    struct tracer_summary summary;
    uint8_t bytes[sizeof sent];
  } now = {.bytes = {0}};
  if (debuggee_current) {
    debuggee_describe(debuggee_current, &now.summary.context);
    now.summary.breakpoints = debuggee_current->breakpoint_count;
    now.summary.is_attached = debuggee_current->phase == DEBUGGEE_ATTACHED;
  }
  now.summary.is_busy = is_busy;
  now.summary.stops = stops_count();
  now.summary.missed_events = events_missed_count();
  if (memcmp(now.bytes, sent, sizeof sent) == 0)
    return;
  memcpy(sent, now.bytes, sizeof sent);
  tracer_link_send(agent, (struct tracer_message){MESSAGE_SUMMARY, .body = sent, sizeof sent});
}

// The output of a program that was let go is read for as long as the agent lives, and no longer.
static bool tracer_is_busy(void) {
  bool is_busy = debuggee_current || untracked_are_waiting() || watchdog_is_running();
  summary_send(is_busy || launched_is_open());
  return is_busy || tracer_host_has_calls();
}

static void tracer_gave_up(void) {
  if (debuggee_current)
    debuggee_wake(debuggee_current);
}

const struct tracer_program debug_tracer = {tracer_start, tracer_host_receive, tracer_is_busy,
                                            tracer_gave_up};
