// What the agent starts: events, and calls to the client.
#include "session/internal.h"

#include <errno.h>

struct client_call {
  struct list link;
  uint32_t id;
  sonde_reply_handler *handler;
  void *context;
};

static int session_originate(struct sonde_session *session, const struct sonde_backend *backend,
                             struct frame frame, const pb_msgdesc_t *type, const void *message) {
  if (session->state == SESSION_CLOSED)
    return -ECONNRESET;
  if (session->output.size >= LIMIT_SESSION_EVENT_BYTES)
    return -ENOBUFS;
  frame.service = registry_service_id(session->options.registry, backend);
  if (!frame_append_message(&session->output, frame, type, message))
    return -EINVAL;
  session_wrote(session);
  return 0;
}

static int send_event(struct sonde_session *session, const struct sonde_backend *backend,
                      uint16_t event, const pb_msgdesc_t *type, const void *message) {
  struct frame frame = {.kind = FRAME_EVENT, .method = event};
  int result = session_originate(session, backend, frame, type, message);
  session->options.registry->counters.events_dropped += result == -ENOBUFS;
  return result;
}

static struct client_call *client_call_find(struct sonde_session *session, uint32_t id) {
  LIST_FOR_EACH (link, &session->client_calls) {
    struct client_call *call = CONTAINER_OF(link, struct client_call, link);
    if (call->id == id)
      return call;
  }
  return NULL;
}

static int call_client(struct sonde_session *session, const struct sonde_backend *backend,
                       uint16_t method, const pb_msgdesc_t *type, const void *message,
                       sonde_reply_handler *handler, void *context) {
  if (session->client_call_count >= LIMIT_SESSION_CALLS)
    return -ENOSPC;
  struct client_call *call = malloc(sizeof *call);
  if (!call)
    return -ENOMEM;
  do
    session->last_client_call_id += 2;
  while (!session->last_client_call_id || client_call_find(session, session->last_client_call_id));
  *call = (struct client_call){{0}, session->last_client_call_id, handler, context};

  struct frame frame = {.kind = FRAME_REQUEST, .method = method, .id = call->id};
  int result = session_originate(session, backend, frame, type, message);
  if (result < 0) {
    free(call);
    return result;
  }
  list_append(&session->client_calls, &call->link);
  session->client_call_count++;
  return 0;
}

static void client_call_finish(struct sonde_session *session, struct client_call *call, int error,
                               const void *body, size_t size) {
  list_remove(&call->link);
  session->client_call_count--;
  call->handler(call->context, error, body, size);
  free(call);
}

const char *client_call_receive_reply(struct sonde_session *session, const struct frame *frame) {
  struct client_call *call = client_call_find(session, frame->id);
  if (!call)
    return "a reply answers no call";
  if (frame->status) {
    struct error failure;
    int error = frame_failure(frame, failure.message, sizeof failure.message);
    client_call_finish(session, call, error, failure.message, strlen(failure.message));
  } else {
    client_call_finish(session, call, 0, frame->body, frame->size);
  }
  return NULL;
}

void client_calls_abandon(struct sonde_session *session) {
  static const char sentence[] = "the session closed";
  LIST_FOR_EACH (link, &session->client_calls)
    client_call_finish(session, CONTAINER_OF(link, struct client_call, link), -ECONNRESET, sentence,
                       sizeof sentence - 1);
}

void client_calls_fill_host(struct sonde_host *host) {
  host->send_event = send_event;
  host->call_client = call_client;
}
