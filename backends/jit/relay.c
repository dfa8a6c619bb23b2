// A session's requests go to its executor one at a time, in order. While a call waits for a
// compile, the next may go, so the active ones form a stack.
#include "backends/jit/relay.h"
#include "backends/jit/methods.h"
#include "base/clock.h"
#include "base/text.h"
#include "proto/frame.h"
#include <errno.h>
#include <inttypes.h>

struct operation {
  struct list link;
  struct jit_session *session;
  struct sonde_call *call;
  const struct sonde_method *method;
  struct buffer request;
  uint64_t serial; // 0 while queued
  uint32_t deadline_ms;
  uint64_t deadline_ns; // 0 unless the executor owes an answer

  // Of ReadMem and WriteMem.
  sonde_JitRange rest;
  uint32_t chunk_size; // in the executor's hands
  struct buffer upload;
  bool is_checked, upload_ended, is_cancelled;
};

struct compile {
  struct list link;
  struct jit_session *session; // NULL once it has ended
  uint64_t serial;
  uint32_t id;
};

static struct operation *operation_of(struct list *link) {
  return CONTAINER_OF(link, struct operation, link);
}

static bool operation_is_transfer(const struct operation *operation) {
  return operation->method->flags & SONDE_METHOD_STREAM;
}

static void operation_free(struct operation *operation) {
  list_remove(&operation->link);
  buffer_free(&operation->request);
  buffer_free(&operation->upload);
  free(operation);
}

static void operation_fail(struct operation *operation, int error, const char *sentence) {
  if (operation->call == operation->session->terminate_call) // the session completes that one
    jit_host->observe(operation->call, &(struct sonde_call_observer){0}, NULL);
  else
    jit_host->fail(operation->call, error, "%s", sentence);
  operation_free(operation);
}

static void operation_send(struct operation *operation, enum channel_kind kind, const void *body,
                           size_t size) {
  operation->deadline_ns = clock_now_ns() + operation->deadline_ms * NS_PER_MS;
  jit_session_send(operation->session,
                   (struct channel_header){.kind = (uint16_t)kind,
                                           .method = operation->method->id,
                                           .id = (uint32_t)operation->serial,
                                           .size = operation->chunk_size,
                                           .address = operation->rest.address},
                   body, size);
}

// Returns true if the transfer is over.
static bool transfer_step(struct operation *transfer) {
  struct buffer *upload = &transfer->upload;
  bool is_read = transfer->method->id == sonde_JitMethod_JIT_READ_MEM;
  uint64_t ready = is_read ? jit_host->stream_room(transfer->call) : upload->size;
  if (transfer->is_cancelled) {
    operation_fail(transfer, -ECANCELED, "the transfer was cancelled");
  } else if (upload->failed) {
    operation_fail(transfer, -ENOMEM, "the agent ran out of memory");
  } else if (!is_read && ready > transfer->rest.size) {
    operation_fail(transfer, -EINVAL, "WriteMem was sent more bytes than its range holds");
  } else if (!is_read && transfer->upload_ended && ready < transfer->rest.size) {
    operation_fail(transfer, -EINVAL, "WriteMem was sent fewer bytes than its range holds");
  } else if (!transfer->rest.size) {
    jit_host->stream_end(transfer->call, NULL);
    operation_free(transfer);
  } else {
    transfer->chunk_size = (uint32_t)MIN(MIN(ready, transfer->rest.size), CHANNEL_BODY_BYTES);
    if (ready)
      operation_send(transfer, is_read ? CHANNEL_READ : CHANNEL_WRITE, upload->data,
                     is_read ? 0 : transfer->chunk_size);
    return false;
  }
  return true;
}

static bool transfer_take(struct operation *transfer, const uint8_t *body, size_t size) {
  bool is_read = transfer->method->id == sonde_JitMethod_JIT_READ_MEM;
  if (size != (is_read ? transfer->chunk_size : 0))
    return false;
  if (!transfer->is_checked) {
    transfer->is_checked = true;
    jit_host->reply(transfer->call, NULL);
  } else if (is_read) {
    jit_host->stream_write(transfer->call, body, size);
  } else {
    buffer_consume(&transfer->upload, transfer->chunk_size);
    jit_host->stream_grant(transfer->call, transfer->chunk_size);
  }
  transfer->rest.address += transfer->chunk_size;
  transfer->rest.size -= transfer->chunk_size;
  transfer->deadline_ns = 0;
  return true;
}

// Moves the newest active operation along. True if the executor can take another.
static bool relay_make_way(struct jit_session *session) {
  while (!list_is_empty(&session->active)) {
    struct operation *top = operation_of(session->active.previous);
    if (!operation_is_transfer(top))
      return !list_is_empty(&session->compiles) &&
             CONTAINER_OF(session->compiles.previous, struct compile, link)->serial > top->serial;
    if (top->deadline_ns || !transfer_step(top))
      return false;
  }
  return true;
}

void jit_relay_advance(struct jit_session *session) {
  if (session->state != JIT_RUNNING || !relay_make_way(session) || list_is_empty(&session->queued))
    return;
  struct operation *next = operation_of(session->queued.next);
  list_remove(&next->link);
  list_append(&session->active, &next->link);
  next->serial = ++session->last_serial;
  operation_send(next, CHANNEL_REQUEST, next->request.data, next->request.size);
}

static bool method_runs_code(uint16_t id) {
  return id == sonde_JitMethod_JIT_CALL_INT_VOID || id == sonde_JitMethod_JIT_CALL_VOID_VOID ||
         id == sonde_JitMethod_JIT_CALL_MAIN || id == sonde_JitMethod_JIT_LOAD_LIBRARY ||
         id == sonde_JitMethod_JIT_TERMINATE_SESSION;
}

static void operation_cancelled(void *context) {
  struct operation *operation = context;
  struct jit_session *session = operation->session;
  operation->is_cancelled = true;
  if (!operation->serial)
    operation_fail(operation, -ECANCELED, "the request was cancelled");
  else if (method_runs_code(operation->method->id))
    jit_session_kill(session, sonde_JitEndReason_JIT_END_TERMINATED,
                     "a running call was cancelled, by its client or by the agent's shutdown");
  jit_relay_advance(session);
}

static void operation_writable(void *context) {
  jit_relay_advance(((struct operation *)context)->session);
}

static void operation_received(void *context, const uint8_t *data, size_t size) {
  struct operation *operation = context;
  if (operation->method->id != sonde_JitMethod_JIT_WRITE_MEM)
    return;
  operation->upload_ended = !data;
  buffer_append(&operation->upload, data, size);
  jit_relay_advance(operation->session);
}

// An idle executor exits in order, so that its exit handlers run: then this returns true, and it is
// to be sent the request. A busy one cannot be asked to. Either way the reply follows its end.
static bool terminate_begin(struct jit_session *session, struct sonde_call *call) {
  if (session->terminate_call) {
    jit_host->fail(call, -EBUSY, "the JIT session is already being terminated");
    return false;
  }
  session->terminate_call = call;
  if (session->state == JIT_RUNNING && list_is_empty(&session->active) &&
      list_is_empty(&session->compiles))
    return true;
  if (session->state != JIT_DYING)
    jit_session_kill(session, sonde_JitEndReason_JIT_END_TERMINATED,
                     "the client terminated the JIT session");
  return false;
}

static uint32_t requested_deadline_ms(uint16_t id, const void *request) {
  if (id == sonde_JitMethod_JIT_CALL_MAIN)
    return ((const sonde_JitMainCall *)request)->call.deadline_ms;
  if (id == sonde_JitMethod_JIT_CALL_INT_VOID || id == sonde_JitMethod_JIT_CALL_VOID_VOID)
    return ((const sonde_JitCall *)request)->deadline_ms;
  return 0;
}

void jit_relay_request(struct sonde_call *call, const struct sonde_method *method,
                       const void *request) {
  static const struct sonde_call_observer observer = {operation_cancelled, operation_writable,
                                                      operation_received};
  struct jit_session *session = jit_session_for(call);
  if (!session)
    return;

  struct operation *operation = malloc(sizeof *operation);
  if (!operation) {
    jit_host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  if (method->id == sonde_JitMethod_JIT_TERMINATE_SESSION && !terminate_begin(session, call)) {
    free(operation);
    return;
  }
  uint32_t deadline_ms = requested_deadline_ms(method->id, request) ?: UINT32_MAX;
  *operation = (struct operation){.session = session,
                                  .call = call,
                                  .method = method,
                                  .deadline_ms = MIN(deadline_ms, session->limits.deadline_ms)};
  if (operation_is_transfer(operation))
    operation->rest = *(const sonde_JitRange *)request;
  if ((request && !message_append(&operation->request, method->request_type, request)) ||
      operation->request.failed) {
    operation_fail(operation, -ENOMEM, "the agent ran out of memory");
    return;
  }
  list_append(&session->queued, &operation->link);
  jit_host->observe(call, &observer, operation);
  jit_relay_advance(session);
}

static void compile_answer(struct jit_session *session, uint32_t id, uint64_t address,
                           const char *sentence) {
  if (session->state == JIT_RUNNING)
    jit_session_send(
        session,
        (struct channel_header){
            .kind = CHANNEL_COMPILED, .error = address ? 0 : -EIO, .id = id, .address = address},
        sentence, address ? 0 : strlen(sentence));
}

static void compile_replied(void *context, int error, const uint8_t *body, size_t size) {
  AUTO_FREE struct compile *compile = context;
  list_remove(&compile->link);
  if (!compile->session)
    return;
  sonde_JitAddress reply = {0};
  if (error)
    compile_answer(compile->session, compile->id, 0, (const char *)body);
  else if (!message_decode(body, size, sonde_JitAddress_fields, &reply))
    compile_answer(compile->session, compile->id, 0, "the client's reply is malformed");
  else
    compile_answer(compile->session, compile->id, reply.address, "the client gave no address");
}

static void compile_start(struct jit_session *session, const struct channel_header *header) {
  struct compile *compile = malloc(sizeof *compile);
  int result = -ENOMEM;
  if (compile) {
    *compile = (struct compile){{0}, session, ++session->last_serial, header->id};
    result = jit_host->call_client(jit_host->call_session(session->call), jit_service,
                                   sonde_JitClientMethod_JIT_CLIENT_REQUEST_COMPILE,
                                   sonde_JitAddress_fields, &(sonde_JitAddress){header->address},
                                   compile_replied, compile);
  }
  if (result == 0) {
    list_append(&session->compiles, &compile->link);
    return;
  }
  free(compile);
  compile_answer(session, header->id, 0, "the agent could not ask the client");
}

static bool operation_take(struct operation *operation, const struct channel_packet *packet,
                           size_t size) {
  if (operation->call == operation->session->terminate_call)
    return false;
  if (method_runs_code(operation->method->id))
    jit_session_flush(operation->session);
  if (packet->header.error) {
    struct error failure;
    TEXT_COPY(failure.message, (const char *)packet->body);
    text_make_printable(failure.message);
    int error = packet->header.error;
    operation_fail(operation, error < 0 && error > -4096 ? error : -EIO, failure.message);
    return true;
  }
  if (operation_is_transfer(operation))
    return transfer_take(operation, packet->body, size);
  union jit_reply reply;
  const pb_msgdesc_t *type = operation->method->reply_type;
  if (type && !message_decode(packet->body, size, type, &reply))
    return false;
  jit_host->reply(operation->call, &reply);
  operation_free(operation);
  return true;
}

static struct operation *operation_awaiting(struct jit_session *session, uint32_t id) {
  LIST_FOR_EACH (link, &session->active)
    if ((uint32_t)operation_of(link)->serial == id && operation_of(link)->deadline_ns)
      return operation_of(link);
  return NULL;
}

bool jit_relay_receive(struct jit_session *session, const struct channel_packet *packet,
                       size_t size) {
  if (packet->header.kind == CHANNEL_COMPILE) {
    compile_start(session, &packet->header);
  } else {
    struct operation *operation = operation_awaiting(session, packet->header.id);
    if (packet->header.kind != CHANNEL_REPLY || !operation ||
        !operation_take(operation, packet, size))
      return false;
  }
  jit_relay_advance(session);
  return true;
}

void jit_relay_check_deadlines(struct jit_session *session, uint64_t now_ns) {
  LIST_FOR_EACH (link, &session->active) {
    const struct operation *operation = operation_of(link);
    if (!operation->deadline_ns || now_ns < operation->deadline_ns)
      continue;
    jit_session_kill(session, sonde_JitEndReason_JIT_END_DEADLINE,
                     "the JIT code overran the deadline of %g s for %s%s",
                     operation->deadline_ms / 1e3, operation->method->name,
                     list_is_empty(&session->compiles) ? ""
                                                       : ", waiting for the client to compile");
    return;
  }
}

void jit_relay_abandon(struct jit_session *session, int error, const char *sentence) {
  while (!list_is_empty(&session->active))
    operation_fail(operation_of(session->active.previous), error, sentence);
  LIST_FOR_EACH (link, &session->queued)
    operation_fail(operation_of(link), error, sentence);
  LIST_FOR_EACH (link, &session->compiles) {
    CONTAINER_OF(link, struct compile, link)->session = NULL;
    list_remove(link);
  }
}
