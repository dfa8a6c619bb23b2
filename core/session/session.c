#include "session/internal.h"

#include "base/log.h"
#include "base/text.h"
#include "proto/session.pb.h"
#include <assert.h>
#include <errno.h>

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
