#include "backends/debug/tracer_host.h"

#include "backends/debug/messages.h"
#include "base/clock.h"
#include "base/list.h"
#include "loop/job.h"
#include "loop/loop.h"
#include "proto/frame.h"
#include <stdarg.h>
#include <stdio.h>

enum {
  REPLY_WAIT_MS = 10
};

struct remote_call {
  struct list link;
  uint32_t id;
  const struct sonde_method *method;
  struct sonde_session *session; // an address in the agent, only to compare
  size_t room;
  bool is_cancelled, leads_nowhere, reply_may_wait;
  struct sonde_call_observer observer;
  void *context;
};

static struct {
  struct tracer_link *link;
  const struct sonde_method *methods;
  size_t method_count;
  struct list calls;
  uint32_t module_ids;
  struct sonde_job *reply_timer;
  bool has_waiting_reply;
  uint32_t waiting_id;
} agent;

static void waiting_reply_send(void *context UNUSED) {
  if (!agent.has_waiting_reply)
    return;
  agent.has_waiting_reply = false;
  job_stop(agent.reply_timer);
  tracer_link_send(agent.link, (struct tracer_message){MESSAGE_REPLY, agent.waiting_id});
}

static void agent_send(struct tracer_message message) {
  waiting_reply_send(NULL);
  tracer_link_send(agent.link, message);
}

static struct remote_call *remote(const struct sonde_call *call) {
  return (struct remote_call *)call;
}

static void call_free(struct remote_call *call) {
  list_remove(&call->link);
  free(call);
}

static void failure_send(uint32_t id, int error, const char *sentence) {
  agent_send((struct tracer_message){MESSAGE_FAILURE, id, (uint64_t)-error, sentence,
                                     strlen(sentence) + 1});
}

static void message_send(const struct remote_call *call, uint32_t kind, const pb_msgdesc_t *type,
                         const void *message) {
  AUTO_BUFFER struct buffer body = {0};
  if (type && (!message_append(&body, type, message) || body.failed))
    failure_send(call->id, -ENOMEM, "the agent ran out of memory");
  else
    agent_send((struct tracer_message){kind, call->id, 0, body.data, body.size});
}

static void reply(struct sonde_call *call, const void *message) {
  if (remote(call)->reply_may_wait && agent.reply_timer) {
    waiting_reply_send(NULL);
    agent.has_waiting_reply = true;
    agent.waiting_id = remote(call)->id;
    job_at(agent.reply_timer, clock_now_ns() + REPLY_WAIT_MS * NS_PER_MS);
  } else {
    message_send(remote(call), MESSAGE_REPLY, remote(call)->method->reply_type, message);
  }
  if (!(remote(call)->method->flags & SONDE_METHOD_STREAM))
    call_free(remote(call));
}

static PRINTF_LIKE(3) void fail(struct sonde_call *call, int error, const char *format, ...) {
  struct error failure;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure.message, sizeof failure.message, format, arguments);
  va_end(arguments);
  failure_send(remote(call)->id, error, failure.message);
  call_free(remote(call));
}

static void observe(struct sonde_call *call, const struct sonde_call_observer *observer,
                    void *context) {
  remote(call)->observer = *observer;
  remote(call)->context = context;
}

static struct sonde_session *call_session(struct sonde_call *call) {
  return remote(call)->session;
}

static size_t stream_room(const struct sonde_call *call) {
  return remote(call)->leads_nowhere ? RELAY_WINDOW_BYTES : remote(call)->room;
}

static void stream_write(struct sonde_call *call, const void *data, size_t size) {
  if (remote(call)->leads_nowhere)
    return;
  remote(call)->room -= size;
  agent_send((struct tracer_message){MESSAGE_DATA, remote(call)->id, 0, data, size});
}

static void stream_end(struct sonde_call *call, const void *message) {
  message_send(remote(call), MESSAGE_END, remote(call)->method->end_type, message);
  call_free(remote(call));
}

const struct sonde_host *tracer_host_init(struct tracer_link *link,
                                          const struct sonde_method *methods, size_t count) {
  static const struct sonde_host host = {.reply = reply,
                                         .fail = fail,
                                         .observe = observe,
                                         .call_session = call_session,
                                         .stream_room = stream_room,
                                         .stream_write = stream_write,
                                         .stream_end = stream_end,
                                         .job_new = job_new,
                                         .job_free = job_free,
                                         .job_at = job_at,
                                         .job_watch = job_watch,
                                         .job_stop = job_stop,
                                         .should_yield = loop_should_yield};
  agent.link = link;
  agent.methods = methods;
  agent.method_count = count;
  list_init(&agent.calls);
  agent.reply_timer = job_new(waiting_reply_send, NULL);
  return &host;
}

static void call_begin(const struct tracer_message *message) {
  const uint8_t *body = message->body;
  const struct sonde_method *method = agent.methods;
  while (method->id != body[0] && method < agent.methods + agent.method_count - 1)
    method++;
  AUTO_FREE void *request = malloc(method->request_size);
  struct remote_call *call = malloc(sizeof *call);
  if (!request || !call ||
      !message_decode(body + 1, message->size - 1, method->request_type, request)) {
    free(call);
    failure_send(message->id, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *call = (struct remote_call){.id = message->id,
                               .method = method,
                               .session = (struct sonde_session *)(uintptr_t)message->value,
                               .room = RELAY_WINDOW_BYTES};
  list_append(&agent.calls, &call->link);
  method->handle((struct sonde_call *)call, request);
}

static struct remote_call *call_find(uint32_t id) {
  LIST_FOR_EACH (link, &agent.calls)
    if (CONTAINER_OF(link, struct remote_call, link)->id == id)
      return CONTAINER_OF(link, struct remote_call, link);
  return NULL;
}

static void call_add_room(uint32_t id, size_t size) {
  struct remote_call *call = call_find(id);
  if (!call)
    return;
  call->room += size;
  if (call->observer.writable)
    call->observer.writable(call->context);
}

// Each callback may complete the call.
static void call_cancel(uint32_t id, bool leads_nowhere) {
  struct remote_call *call = call_find(id);
  if (!call)
    return;
  bool was_cancelled = call->is_cancelled;
  call->is_cancelled = true;
  call->leads_nowhere |= leads_nowhere;
  if (!was_cancelled && call->observer.cancelled)
    call->observer.cancelled(call->context);
  call_add_room(id, 0);
}

void tracer_host_receive(void *context UNUSED, const struct tracer_message *message) {
  if (!message) {
    LIST_FOR_EACH (link, &agent.calls)
      call_cancel(CONTAINER_OF(link, struct remote_call, link)->id, true);
  } else if (message->kind == MESSAGE_MODULE_IDS) {
    agent.module_ids = (uint32_t)message->value;
  } else if (message->kind == MESSAGE_CALL) {
    call_begin(message);
  } else if (message->kind == MESSAGE_CANCEL) {
    call_cancel(message->id, message->value);
  } else {
    call_add_room(message->id, message->value);
  }
}

bool tracer_host_has_calls(void) {
  return !list_is_empty(&agent.calls);
}

void tracer_host_let_reply_wait(struct sonde_call *call) {
  remote(call)->reply_may_wait = true;
}

uint32_t tracer_module_id(const struct module *module) {
  return agent.module_ids + module->id % MODULE_IDS_PER_TRACER;
}

void tracer_describe_module(const struct module *module, sonde_Module *description) {
  module_describe(module, description);
  description->id = tracer_module_id(module);
}

void tracer_grant_module(struct sonde_call *call, struct module *module) {
  int fd = module->file.fd, debug_fd = module->debug_file.fd;
  if (!module_served_file(module, false))
    return;
  sonde_Module description;
  tracer_describe_module(module, &description);
  waiting_reply_send(NULL);
  tracer_link_attach_fd(agent.link, fd);
  if (debug_fd >= 0)
    tracer_link_attach_fd(agent.link, debug_fd);
  agent_send((struct tracer_message){MESSAGE_MODULE, remote(call)->id, debug_fd < 0 ? 1 : 2,
                                     &description, sizeof description});
}
