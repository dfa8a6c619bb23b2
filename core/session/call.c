// A call from the client, from its request to its completion, with the credits of its stream.
#include "session/internal.h"

#include "base/cursor.h"
#include "base/log.h"
#include <assert.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

struct sonde_call {
  struct list link;
  struct sonde_session *session;
  const struct sonde_method *method;
  struct frame header; // service, method and id
  bool streaming, cancelled, upload_ended;
  bool owed_notice; // during calls_notify
  uint64_t send_credit, receive_credit;
  struct sonde_call_observer observer;
  void *context;
};

struct sonde_call *call_new(struct sonde_session *session, const struct sonde_method *method,
                            const struct frame *request) {
  struct sonde_call *call = malloc(sizeof *call);
  if (!call)
    return NULL;
  *call = (struct sonde_call){
      .session = session,
      .method = method,
      .header = {.service = request->service, .method = request->method, .id = request->id},
      .send_credit = STREAM_WINDOW_BYTES,
      .receive_credit = STREAM_WINDOW_BYTES,
  };
  list_append(&session->calls, &call->link);
  session->call_count++;
  session->references++;
  session->options.registry->counters.open_calls++;
  return call;
}

static void call_free(struct sonde_call *call) {
  struct sonde_session *session = call->session;
  list_remove(&call->link);
  free(call);
  session->call_count--;
  session->options.registry->counters.open_calls--;
  session_unref(session);
}

struct sonde_call *call_find(struct sonde_session *session, uint32_t id) {
  LIST_FOR_EACH (link, &session->calls) {
    struct sonde_call *call = CONTAINER_OF(link, struct sonde_call, link);
    if (call->header.id == id)
      return call;
  }
  return NULL;
}

static bool call_has_peer(const struct sonde_call *call) {
  return call->session->state != SESSION_CLOSED;
}

static struct frame call_frame(const struct sonde_call *call, enum frame_kind kind) {
  struct frame frame = call->header;
  frame.kind = (uint8_t)kind;
  frame.flags =
      kind == FRAME_REPLY && call->method->flags & SONDE_METHOD_STREAM ? FRAME_FLAG_STREAM : 0;
  return frame;
}

static void call_send(struct sonde_call *call, enum frame_kind kind, const pb_msgdesc_t *type,
                      const void *message) {
  if (!call_has_peer(call))
    return;
  struct buffer *output = &call->session->output;
  if (!frame_append_message(output, call_frame(call, kind), message ? type : NULL, message))
    frame_append_failure(output, call_frame(call, kind), -EIO,
                         "the backend's answer cannot be encoded");
  session_wrote(call->session);
}

static void call_reply(struct sonde_call *call, const void *message) {
  assert(!call->streaming);
  call_send(call, FRAME_REPLY, call->method->reply_type, message);
  if (call->method->flags & SONDE_METHOD_STREAM)
    call->streaming = true;
  else
    call_free(call);
}

static PRINTF_LIKE(3) void call_fail(struct sonde_call *call, int error, const char *format, ...) {
  struct error failure;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure.message, sizeof failure.message, format, arguments);
  va_end(arguments);
  // A plug-in may give none, and so may a child whose words a backend passes on.
  if (!failure.message[0])
    error_format(&failure, "%s failed: %s", call->method->name, strerror(-error));
  struct sonde_session *session = call->session;
  log_debug("%s: call %u failed: %s", session->peer, call->header.id, failure.message);
  session->options.registry->counters.requests_failed++;
  if (call_has_peer(call)) {
    frame_append_failure(&session->output,
                         call_frame(call, call->streaming ? FRAME_END : FRAME_REPLY), error,
                         failure.message);
    session_wrote(session);
  }
  call_free(call);
}

static void call_observe(struct sonde_call *call, const struct sonde_call_observer *observer,
                         void *context) {
  call->observer = *observer;
  call->context = context;
}

static struct sonde_session *call_session(struct sonde_call *call) {
  return call->session;
}

static int call_take_fd(struct sonde_call *call) {
  return call->session->request_fd >= 0 ? fd_take(&call->session->request_fd) : -EBADF;
}

static size_t stream_room(const struct sonde_call *call) {
  if (!call->streaming)
    return 0;
  if (!call_has_peer(call))
    return LIMIT_SESSION_OUTPUT_BYTES;
  if (call->session->output.size >= LIMIT_SESSION_OUTPUT_BYTES)
    return 0;
  return (size_t)MIN(call->send_credit, LIMIT_SESSION_OUTPUT_BYTES);
}

static void stream_write(struct sonde_call *call, const void *data, size_t size) {
  if (!call_has_peer(call) || !size)
    return;
  assert(call->streaming && size <= call->send_credit);
  call->send_credit -= size;
  struct frame frame = call_frame(call, FRAME_DATA);
  for (size_t done = 0; done < size; done += frame.size) {
    frame.body = (const uint8_t *)data + done;
    frame.size = (uint32_t)MIN(size - done, LIMIT_FRAME_BODY_BYTES);
    frame_append(&call->session->output, frame);
  }
  session_wrote(call->session);
}

static void stream_end(struct sonde_call *call, const void *message) {
  assert(call->streaming);
  call_send(call, FRAME_END, call->method->end_type, message);
  call_free(call);
}

static void stream_grant(struct sonde_call *call, size_t size) {
  if (!call_has_peer(call) || !size)
    return;
  call->receive_credit += size;
  frame_append_credit(&call->session->output, call->header, (uint32_t)size);
  session_wrote(call->session);
}

static void call_cancel(struct sonde_call *call) {
  if (call->cancelled)
    return;
  call->cancelled = true;
  if (call->observer.cancelled)
    call->observer.cancelled(call->context);
}

static void call_wake_writer(struct sonde_call *call) {
  if (call->observer.writable && stream_room(call))
    call->observer.writable(call->context);
}

static const char *call_receive_credit(struct sonde_call *call, const struct frame *frame) {
  struct cursor body = cursor_make(frame->body, frame->size);
  uint32_t bytes = cursor_u32(&body);
  if (body.failed)
    return "a credit frame needs a 4-byte count";
  call->send_credit = MIN(call->send_credit + bytes, UINT32_MAX);
  call_wake_writer(call);
  return NULL;
}

static const char *call_receive_upload(struct sonde_call *call, const struct frame *frame) {
  bool is_end = frame->kind == FRAME_END;
  if (call->upload_ended || (!is_end && frame->size > call->receive_credit))
    return "data came after its end or beyond its credit";
  call->upload_ended = is_end;
  size_t size = is_end ? 0 : frame->size;
  call->receive_credit -= size;
  if (call->observer.received && (size || is_end))
    call->observer.received(call->context, is_end ? NULL : frame->body, size);
  return NULL;
}

const char *call_receive(struct sonde_call *call, const struct frame *frame) {
  if (frame->kind == FRAME_CREDIT)
    return call_receive_credit(call, frame);
  if (frame->kind != FRAME_CANCEL)
    return call_receive_upload(call, frame);
  call_cancel(call);
  return NULL;
}

// An observer may complete any of the session's calls, so no position in the list is kept across
// one. Each call that is told moves to the back, and the first goes last next time.
static void calls_notify(struct sonde_session *session, void (*notify)(struct sonde_call *call)) {
  LIST_FOR_EACH (link, &session->calls)
    CONTAINER_OF(link, struct sonde_call, link)->owed_notice = true;
  while (!list_is_empty(&session->calls)) {
    struct sonde_call *call = CONTAINER_OF(session->calls.next, struct sonde_call, link);
    list_remove(&call->link);
    list_append(&session->calls, &call->link);
    if (!call->owed_notice)
      break;
    call->owed_notice = false;
    notify(call);
  }
}

void calls_cancel(struct sonde_session *session) {
  calls_notify(session, call_cancel);
}

void calls_wake_writers(struct sonde_session *session) {
  calls_notify(session, call_wake_writer);
}

void calls_fill_host(struct sonde_host *host) {
  host->reply = call_reply;
  host->fail = call_fail;
  host->observe = call_observe;
  host->call_session = call_session;
  host->take_fd = call_take_fd;
  host->stream_room = stream_room;
  host->stream_write = stream_write;
  host->stream_end = stream_end;
  host->stream_grant = stream_grant;
}
