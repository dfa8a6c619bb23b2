#include "session/internal.h"

#include "base/log.h"
#include "base/text.h"
#include "proto/session.pb.h"
#include <assert.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

struct sonde_session *session_new(const struct session_options *options) {
  struct sonde_session *session = calloc(1, sizeof *session);
  if (!session)
    return NULL;
  session->options = *options;
  TEXT_COPY(session->peer, options->peer);
  session->references = 1;
  session->request_fd = -1;
  list_init(&session->calls);
  list_init(&session->client_calls);
  return session;
}

void session_unref(struct sonde_session *session) {
  if (--session->references)
    return;
  buffer_free(&session->input);
  buffer_free(&session->output);
  free(session);
}

void session_free(struct sonde_session *session) {
  if (!session)
    return;
  session->options.wake = NULL;
  session_close(session, 0, NULL);
  session_unref(session);
}

enum session_state session_state(const struct sonde_session *session) {
  return session->state;
}

const char *session_peer(const struct sonde_session *session) {
  return session->peer;
}

void session_wrote(struct sonde_session *session) {
  if (session->output.size >= LIMIT_SESSION_OUTPUT_BYTES)
    session->streams_starved = true;
  if (session->options.wake)
    session->options.wake(session->options.context);
}

void session_close(struct sonde_session *session, int error, const char *sentence) {
  if (session->state == SESSION_CLOSED)
    return;
  bool was_open = session->state != SESSION_AWAITING_HELLO;
  session->state = SESSION_CLOSED;
  if (sentence) {
    bool is_notable = error == -EKEYREJECTED && log_admits_refusal();
    log_line(is_notable ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG, "%s: closed: %s", session->peer,
             sentence);
    frame_append_failure(&session->output, (struct frame){.kind = FRAME_END}, error, sentence);
  }
  while (session->passed_fd_count)
    session->options.close_fd(session->passed_fds[--session->passed_fd_count]);
  client_calls_abandon(session);
  calls_cancel(session);
  calls_wake_writers(session);
  const struct registry *registry = session->options.registry;
  for (size_t i = 0; was_open && i < registry->count; i++)
    if (registry->backends[i]->session_closed)
      registry->backends[i]->session_closed(session);
  session_wrote(session);
}

void session_shut_down(struct sonde_session *session) {
  if (session->state == SESSION_OPEN) {
    session->state = SESSION_SHUTTING_DOWN;
    frame_append(&session->output,
                 (struct frame){.kind = FRAME_EVENT,
                                .service = SESSION_SERVICE_ID,
                                .method = sonde_SessionEvent_SESSION_EVENT_SHUTDOWN});
    session_wrote(session);
  }
  if (session->call_count)
    calls_cancel(session);
  else
    session_close(session, -ESHUTDOWN, "the agent is shutting down");
}

void session_refuse(struct sonde_session *session, const struct frame *request, int error,
                    const char *format, ...) {
  struct error refusal;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(refusal.message, sizeof refusal.message, format, arguments);
  va_end(arguments);
  log_debug("%s: call %u refused: %s", session->peer, request->id, refusal.message);
  session->options.registry->counters.requests_failed++;
  struct frame reply = {.kind = FRAME_REPLY,
                        .service = request->service,
                        .method = request->method,
                        .id = request->id};
  frame_append_failure(&session->output, reply, error, refusal.message);
  session_wrote(session);
}

void session_receive(struct sonde_session *session, const void *bytes, size_t size) {
  if (session->state != SESSION_CLOSED)
    buffer_append(&session->input, bytes, size);
}

void session_receive_fd(struct sonde_session *session, int fd) {
  if (session->passed_fd_count == LIMIT_PASSED_FDS)
    session_close(session, -EPROTO, "descriptors were passed that no request claims");
  if (session->state == SESSION_CLOSED)
    session->options.close_fd(fd);
  else
    session->passed_fds[session->passed_fd_count++] = fd;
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

void session_take_output(struct sonde_session *session, struct buffer *empty) {
  assert(!empty->size);
  struct buffer taken = session->output;
  session->output = *empty;
  session->output.failed = taken.failed;
  *empty = taken;
  if (session->streams_starved) {
    session->streams_starved = false;
    calls_wake_writers(session);
  }
}

static uint32_t session_rights(const struct sonde_session *session) {
  return session->options.rights;
}

static void **session_slot(struct sonde_session *session, const struct sonde_backend *backend) {
  return &session->slots[registry_service_id(session->options.registry, backend) - 1];
}

void session_fill_host(struct sonde_host *host) {
  host->abi_version = SONDE_BACKEND_ABI_VERSION;
  host->size = sizeof *host;
  host->session_rights = session_rights;
  host->session_slot = session_slot;
  calls_fill_host(host);
  client_calls_fill_host(host);
}
