#include "backends/debug/relay.h"

#include "base/clock.h"
#include "base/list.h"
#include "base/log.h"
#include "helper/tracer_link.h"
#include "loop/timer.h"
#include "modules/grants.h"
#include "proto/frame.h"
#include "stream/pump.h"

// Limit: for a tracer to end a call that was cancelled, as when its process holds it up. Past it:
// the call fails, and the tracer goes on alone.
#define LIMIT_DEBUG_CANCEL_MS 3000U

// The agent's own modules have the lower half of the ids.
#define FIRST_MODULE_ID (UINT32_C(1) << 31)

struct tracer {
  struct list link;
  struct tracer_link *channel;
  uint32_t pid; // of its process; 0 until a launched one has started
  uint32_t module_ids;
  char *program; // until its launch has been logged
  struct list calls;
  struct tracer_summary summary;
};

struct relayed_call {
  struct list link;
  struct tracer *tracer; // NULL once only the rest of its stream is left to send
  struct sonde_call *call;
  const struct sonde_method *method;
  uint32_t id;
  struct grants *grants; // of an attachment only
  bool has_replied;
  struct buffer backlog;
  size_t uncredited_bytes;
  sonde_DebugEnd end;
  struct loop_timer deadline;
};

static const struct sonde_host *host;
static struct list tracers = LIST_INITIALIZER(tracers);
static uint64_t past_stops, past_missed_events; // of the tracers that are gone

static struct tracer *tracer_of(struct list *link) {
  return CONTAINER_OF(link, struct tracer, link);
}

static struct relayed_call *call_of(struct list *link) {
  return CONTAINER_OF(link, struct relayed_call, link);
}

static void tracer_free(struct tracer *tracer) {
  past_stops += tracer->summary.stops;
  past_missed_events += tracer->summary.missed_events;
  tracer_link_close(tracer->channel);
  list_remove(&tracer->link);
  free(tracer->program);
  free(tracer);
}

static void tracer_free_if_idle(struct tracer *tracer) {
  if (tracer && list_is_empty(&tracer->calls) && !tracer->summary.is_busy)
    tracer_free(tracer);
}

static void call_free(struct relayed_call *relayed) {
  loop_timer_stop(&relayed->deadline);
  list_remove(&relayed->link);
  grants_unref(relayed->grants);
  buffer_free(&relayed->backlog);
  free(relayed);
}

static void call_fail(struct relayed_call *relayed, int error, const char *sentence) {
  host->fail(relayed->call, error, "%s", sentence);
  call_free(relayed);
}

static void call_tell(const struct relayed_call *relayed, uint32_t kind, uint64_t value) {
  tracer_link_send(relayed->tracer->channel, (struct tracer_message){kind, relayed->id, value});
}

// Ends the call without the tracer's word.
static void call_abandon(struct relayed_call *relayed, int error, const char *sentence) {
  if (relayed->tracer)
    call_tell(relayed, MESSAGE_CANCEL, true);
  call_fail(relayed, error, sentence);
}

static void call_flush(void *context) {
  struct relayed_call *relayed = context;
  size_t size = relayed->backlog.size;
  if (stream_flush(host, relayed->call, &relayed->backlog) && !relayed->tracer) {
    host->stream_end(relayed->call, &relayed->end);
    call_free(relayed);
    return;
  }
  relayed->uncredited_bytes += size - relayed->backlog.size;
  if (relayed->tracer && relayed->uncredited_bytes >= RELAY_WINDOW_BYTES / 2) {
    call_tell(relayed, MESSAGE_CREDIT, relayed->uncredited_bytes);
    relayed->uncredited_bytes = 0;
  }
}

static void call_overdue(struct loop_timer *timer) {
  struct relayed_call *relayed = CONTAINER_OF(timer, struct relayed_call, deadline);
  struct tracer *tracer = relayed->tracer;
  // It is the client that is slow.
  if (relayed->backlog.size && relayed->grants) {
    loop_timer_set_in_ms(timer, LIMIT_DEBUG_CANCEL_MS, call_overdue);
    return;
  }
  call_abandon(relayed, -ETIMEDOUT,
               "the process, or its file system, is holding the debugger up; it will be let go "
               "when it can be");
  tracer_free_if_idle(tracer);
}

static void call_cancelled(void *context) {
  struct relayed_call *relayed = context;
  struct tracer *tracer = relayed->tracer;
  if (relayed->has_replied && !relayed->grants) {
    call_abandon(relayed, -ECANCELED, "the call was cancelled");
    tracer_free_if_idle(tracer);
  } else if (tracer) {
    call_tell(relayed, MESSAGE_CANCEL, false);
    loop_timer_set_in_ms(&relayed->deadline, LIMIT_DEBUG_CANCEL_MS, call_overdue);
  }
}

static void call_reply(struct relayed_call *relayed, const struct tracer_message *message) {
  union {
    sonde_DebugContext context;
    sonde_DebugModulePage page;
    sonde_DebugFunctionCode code;
    sonde_DebugValue value;
    sonde_DebugBreakpoint breakpoint;
  } reply;
  const pb_msgdesc_t *type = relayed->method->reply_type;
  if (type && !message_decode(message->body, message->size, type, &reply)) {
    call_abandon(relayed, -EPROTO, "the debugger's reply is malformed");
    return;
  }
  host->reply(relayed->call, &reply);
  relayed->has_replied = true;
  if (!(relayed->method->flags & SONDE_METHOD_STREAM))
    call_free(relayed);
}

static void call_receive(struct relayed_call *relayed, const struct tracer_message *message) {
  if (message->kind == MESSAGE_REPLY) {
    call_reply(relayed, message);
  } else if (message->kind == MESSAGE_FAILURE) {
    // If it was a stream's reply that could not be sent, the tracer still has the call.
    call_abandon(relayed, -(int)message->value, message->body);
  } else if (message->kind == MESSAGE_END) {
    message_decode(message->body, message->size, sonde_DebugEnd_fields, &relayed->end);
    list_remove(&relayed->link);
    relayed->tracer = NULL;
    call_flush(relayed);
  } else {
    buffer_append(&relayed->backlog, message->body, message->size);
    if (relayed->backlog.failed)
      call_abandon(relayed, -ENOMEM, "the agent ran out of memory for events");
    else
      call_flush(relayed);
  }
}

// The files stay open for as long as the session, which may name frames after it has detached.
static void module_receive(struct tracer *tracer, const struct relayed_call *relayed,
                           const struct tracer_message *message) {
  AUTO_CLOSE int fd = tracer_link_take_fd(tracer->channel);
  AUTO_CLOSE int debug_fd = message->value > 1 ? tracer_link_take_fd(tracer->channel) : -1;
  const sonde_Module *description = message->body;
  struct module *module =
      relayed && fd >= 0 ? module_for_names(description, fd_take(&fd), fd_take(&debug_fd)) : NULL;
  if (!module)
    return;
  module->id = description->id;
  grants_add(relayed->grants, module);
  module_unref(module);
}

static void summary_receive(struct tracer *tracer, const struct tracer_summary *summary) {
  tracer->summary = *summary;
  if (!tracer->program || !summary->context.pid)
    return;
  tracer->pid = summary->context.pid;
  log_line(LOG_LEVEL_AUDIT, "process %u will run %s", tracer->pid, tracer->program);
  log_line(LOG_LEVEL_AUDIT, "debugging process %u", tracer->pid);
  free(tracer->program);
  tracer->program = NULL;
}

static void tracer_receive(void *context, const struct tracer_message *message) {
  struct tracer *tracer = context;
  struct relayed_call *relayed = NULL;
  LIST_FOR_EACH (link, &tracer->calls) {
    if (!message)
      call_fail(call_of(link), -EIO, "the agent's child " TRACER_NAME " has ended unexpectedly");
    else if (call_of(link)->id == message->id)
      relayed = call_of(link);
  }
  if (!message)
    tracer->summary.is_busy = false;
  else if (message->kind == MESSAGE_SUMMARY)
    summary_receive(tracer, message->body);
  else if (message->kind == MESSAGE_MODULE)
    module_receive(tracer, relayed, message);
  else if (relayed)
    call_receive(relayed, message);
  tracer_free_if_idle(tracer);
}

static struct tracer *tracer_find(uint32_t pid) {
  LIST_FOR_EACH (link, &tracers)
    if (pid && tracer_of(link)->pid == pid)
      return tracer_of(link);
  return NULL;
}

static uint32_t module_ids_choose(void) {
  static uint32_t last;
  for (bool is_taken = true; is_taken;) {
    last = (last + MODULE_IDS_PER_TRACER) | FIRST_MODULE_ID;
    is_taken = false;
    LIST_FOR_EACH (link, &tracers)
      is_taken |= tracer_of(link)->module_ids == last;
  }
  return last;
}

static int tracer_new(uint32_t pid, const char *program, struct tracer **made,
                      struct error *error) {
  unsigned count = 0;
  LIST_FOR_EACH (link, &tracers)
    count++;
  if (count >= LIMIT_DEBUG_PROCESSES)
    return ERROR(error, -ENOSPC, "the agent is already debugging %u processes, its limit", count);
  struct tracer *tracer = malloc(sizeof *tracer);
  if (!tracer)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  *tracer = (struct tracer){
      .pid = pid, .module_ids = module_ids_choose(), .program = program ? strdup(program) : NULL};
  list_init(&tracer->calls);
  int result = program && !tracer->program
                   ? -ENOMEM
                   : tracer_link_spawn(TRACER_NAME, tracer_receive, tracer, &tracer->channel);
  if (result < 0) {
    tracer_free(tracer);
    return ERROR(error, result, "cannot start a process: %s", strerror(-result));
  }
  list_append(&tracers, &tracer->link);
  tracer_link_send(tracer->channel,
                   (struct tracer_message){MESSAGE_MODULE_IDS, .value = tracer->module_ids});
  *made = tracer;
  return 0;
}

static void call_start(struct tracer *tracer, struct sonde_call *call,
                       const struct sonde_method *method, const void *request) {
  static const struct sonde_call_observer observer = {call_cancelled, call_flush};
  static uint32_t last_id;
  struct sonde_session *session = host->call_session(call);
  AUTO_BUFFER struct buffer body = {0};
  buffer_append_byte(&body, (uint8_t)method->id);
  struct relayed_call *relayed = calloc(1, sizeof *relayed);
  if (!relayed || !message_append(&body, method->request_type, request) || body.failed ||
      (method->end_type && !(relayed->grants = grants_for_session(session)))) {
    free(relayed);
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    tracer_free_if_idle(tracer);
    return;
  }
  relayed->tracer = tracer;
  relayed->call = call;
  relayed->method = method;
  relayed->id = ++last_id;
  list_append(&tracer->calls, &relayed->link);
  host->observe(call, &observer, relayed);
  tracer_link_send(
      tracer->channel,
      (struct tracer_message){MESSAGE_CALL, relayed->id, (uintptr_t)session, body.data, body.size});
}

void relay_attach(struct sonde_call *call, const struct sonde_method *method, const void *request,
                  uint32_t pid, const char *program) {
  struct error error;
  struct tracer *tracer = tracer_find(pid);
  int result = tracer ? 0 : tracer_new(pid, program, &tracer, &error);
  if (result != 0) {
    host->fail(call, result, "%s", error.message);
    return;
  }
  if (pid)
    log_line(LOG_LEVEL_AUDIT, "debugging process %u", pid);
  call_start(tracer, call, method, request);
}

void relay_request(struct sonde_call *call, const struct sonde_method *method, const void *request,
                   uint32_t pid) {
  struct tracer *tracer = tracer_find(pid);
  if (tracer)
    call_start(tracer, call, method, request);
  else
    host->fail(call, -ESRCH, "this session is not attached to process %u", pid);
}

void relay_status(sonde_DebugStatus *status) {
  *status = (sonde_DebugStatus){.stops = past_stops, .missed_events = past_missed_events};
  LIST_FOR_EACH (link, &tracers) {
    const struct tracer_summary *summary = &tracer_of(link)->summary;
    status->contexts += summary->context.pid != 0;
    status->invocations += summary->context.invocations;
    status->breakpoints += summary->breakpoints;
    status->stops += summary->stops;
    status->missed_events += summary->missed_events;
  }
}

void relay_contexts(sonde_DebugContexts *contexts) {
  contexts->contexts_count = 0;
  LIST_FOR_EACH (link, &tracers)
    if (tracer_of(link)->summary.is_attached)
      contexts->contexts[contexts->contexts_count++] = tracer_of(link)->summary.context;
}

void relay_init(const struct sonde_host *given) {
  host = given;
}

void relay_deinit(void) {
  LIST_FOR_EACH (link, &tracers)
    tracer_free(tracer_of(link));
}
