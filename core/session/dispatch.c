// Routes each incoming frame. A request is authorized, then decoded, then handed to its backend.
#include "session/internal.h"

#include "base/log.h"
#include "proto/rights.h"
#include "proto/session.pb.h"
#include <errno.h>

static void dispatch_to_session(struct sonde_session *session, const struct frame *frame) {
  if (frame->method == sonde_SessionMethod_SESSION_PING) {
    log_debug("%s: call %u: session.Ping", session->peer, frame->id);
    frame_append(&session->output,
                 (struct frame){.kind = FRAME_REPLY, .method = frame->method, .id = frame->id});
    session_wrote(session);
  } else if (frame->method == sonde_SessionMethod_SESSION_HELLO) {
    session_refuse(session, frame, -EINVAL, "this session has already said hello");
  } else {
    session_refuse(session, frame, -ENOSYS, "unimplemented: method %u of the session service",
                   frame->method);
  }
}

static uint32_t missing_rights(const struct sonde_session *session,
                               const struct sonde_method *method) {
  uint32_t rights = session->options.rights;
  return method->rights & ~rights & ~(rights & SONDE_RIGHT_DEBUG ? SONDE_RIGHT_PROBE : 0U);
}

static bool request_admit(struct sonde_session *session, const struct frame *frame,
                          const struct sonde_backend *backend, const struct sonde_method *method) {
  uint32_t missing = missing_rights(session, method);
  char names[RIGHTS_TEXT_BYTES];
  if (missing)
    session_refuse(session, frame, -EACCES,
                   "%s.%s needs the right '%s'; start the agent with --allow %s", backend->name,
                   method->name, rights_format(missing, names), names);
  else if (session->state == SESSION_SHUTTING_DOWN &&
           !(method->flags & SONDE_METHOD_DURING_SHUTDOWN))
    session_refuse(session, frame, -ESHUTDOWN, "the agent is shutting down");
  else if (session->call_count >= LIMIT_SESSION_CALLS)
    session_refuse(session, frame, -ENOSPC, "a session can have at most %u unfinished calls",
                   LIMIT_SESSION_CALLS);
  else
    return true;
  return false;
}

static void dispatch_to_backend(struct sonde_session *session, const struct frame *frame) {
  const struct sonde_backend *backend = registry_backend(session->options.registry, frame->service);
  const struct sonde_method *method = backend ? backend_method(backend, frame->method) : NULL;
  if (!method) {
    session_refuse(session, frame, -ENOSYS, "unimplemented: method %u of service %u (%s)",
                   frame->method, frame->service, backend ? backend->name : "unknown");
    return;
  }
  bool is_privileged =
      method->rights & (SONDE_RIGHT_DEBUG | SONDE_RIGHT_EXECUTE | SONDE_RIGHT_PROBE);
  bool is_denied = missing_rights(session, method);
  bool is_notable = is_privileged && (!is_denied || log_admits_refusal());
  log_line(is_notable ? LOG_LEVEL_AUDIT : LOG_LEVEL_DEBUG, "%s: call %u: %s.%s", session->peer,
           frame->id, backend->name, method->name);
  if (!request_admit(session, frame, backend, method))
    return;

  AUTO_FREE void *request = method->request_type ? calloc(1, method->request_size) : NULL;
  const char *reason;
  if (request && !frame_decode(frame, method->request_type, request, &reason)) {
    session_refuse(session, frame, -EINVAL, "the request for %s.%s is malformed: %s", backend->name,
                   method->name, reason);
    return;
  }
  struct sonde_call *call =
      request || !method->request_type ? call_new(session, method, frame) : NULL;
  if (call)
    method->handle(call, request);
  else
    session_refuse(session, frame, -ENOMEM, "the agent ran out of memory");
}

static void dispatch_request(struct sonde_session *session, const struct frame *frame) {
  session->options.registry->counters.requests++;
  if (frame->flags & FRAME_FLAG_FD && session->passed_fd_count) {
    session->request_fd = session->passed_fds[0];
    memmove(session->passed_fds, session->passed_fds + 1, --session->passed_fd_count * sizeof(int));
  }
  // A refusal could not be told apart from the reply to the call that owns this id.
  if (frame->id % 2 == 0 || call_find(session, frame->id))
    session_close(session, -EPROTO, "a request needs an odd id that is not in use");
  else if (frame->service == SESSION_SERVICE_ID)
    dispatch_to_session(session, frame);
  else
    dispatch_to_backend(session, frame);
  if (session->request_fd >= 0)
    session->options.close_fd(fd_take(&session->request_fd));
}

static void session_dispatch(struct sonde_session *session, const struct frame *frame) {
  const char *violation = NULL;
  if (session->state == SESSION_AWAITING_HELLO) {
    session_hello(session, frame);
  } else if (frame->kind == FRAME_REQUEST) {
    dispatch_request(session, frame);
  } else if (frame->kind == FRAME_REPLY) {
    violation = client_call_receive_reply(session, frame);
  } else if (frame->kind != FRAME_EVENT) {
    // No call is no error: the frame may have crossed the call's end on the wire.
    struct sonde_call *call = call_find(session, frame->id);
    if (call)
      violation = call_receive(call, frame);
  }
  if (violation)
    session_close(session, -EPROTO, violation);
}

enum session_step session_step(struct sonde_session *session) {
  if (session->input.failed || session->output.failed) {
    // Frames are appended whole or not at all, so the output is still well formed.
    session->output.failed = false;
    session_close(session, -ENOMEM, "the agent ran out of memory");
  }
  // Streams can fill twice their limit. Input goes on past that, or they could shut out a cancel.
  if (session->state == SESSION_CLOSED || session->output.size >= 3 * LIMIT_SESSION_OUTPUT_BYTES)
    return SESSION_BLOCKED;

  struct frame frame;
  size_t limit =
      session->state == SESSION_AWAITING_HELLO ? LIMIT_HELLO_BODY_BYTES : LIMIT_FRAME_BODY_BYTES;
  int parsed = frame_parse(session->input.data, session->input.size, limit, &frame);
  if (parsed == 0)
    return SESSION_NEEDS_INPUT;
  if (parsed < 0) {
    session_close(session, -EPROTO,
                  parsed == -EMSGSIZE ? "a frame is larger than the limit"
                                      : "a frame is of no known kind; this is a sonde agent");
    return SESSION_BLOCKED;
  }
  session_dispatch(session, &frame);
  buffer_consume(&session->input, FRAME_HEADER_BYTES + frame.size);
  return SESSION_STEPPED;
}
