// The first exchange of a session: authentication and the choice of a version.
#include "session/internal.h"

#include "base/log.h"
#include "base/text.h"
#include "proto/address.h"
#include "proto/session.pb.h"
#include <errno.h>

_Static_assert(pb_membersize(sonde_HelloRequest_token_t, bytes) == LIMIT_TOKEN_BYTES, "schema");
_Static_assert(pb_arraysize(sonde_HelloReply, services) >= LIMIT_SERVICES, "schema");

// Takes the same time whatever the offered token has in common with the real one.
static bool token_matches(const char *token, const sonde_HelloRequest_token_t *offered) {
  uint8_t wanted[LIMIT_TOKEN_BYTES] = {0}, given[LIMIT_TOKEN_BYTES] = {0};
  size_t size = strnlen(token, sizeof wanted);
  memcpy(wanted, token, size);
  memcpy(given, offered->bytes, MIN(offered->size, sizeof given));
  volatile size_t difference = size ^ offered->size;
  for (size_t i = 0; i < sizeof wanted; i++)
    difference |= (size_t)(wanted[i] ^ given[i]);
  return difference == 0;
}

static void hello_reply(struct sonde_session *session, const struct frame *request) {
  sonde_HelloReply reply = {.version = PROTOCOL_VERSION,
                            .agent_version = SONDE_VERSION,
                            .rights = session->options.rights,
                            .max_body_bytes = LIMIT_FRAME_BODY_BYTES,
                            .max_calls = LIMIT_SESSION_CALLS};
  TEXT_COPY(reply.architecture, SONDE_ARCHITECTURE);
  const struct registry *registry = session->options.registry;
  for (size_t i = 0; i < registry->count; i++) {
    sonde_Service *service = &reply.services[reply.services_count++];
    TEXT_COPY(service->name, registry->backends[i]->name);
    service->id = registry_service_id(registry, registry->backends[i]);
    service->version = registry->backends[i]->version;
  }
  struct frame frame = {.kind = FRAME_REPLY, .method = request->method, .id = request->id};
  frame_append_message(&session->output, frame, sonde_HelloReply_fields, &reply);
  session_wrote(session);
}

void session_hello(struct sonde_session *session, const struct frame *frame) {
  sonde_HelloRequest hello;
  if (frame->kind != FRAME_REQUEST || frame->service != SESSION_SERVICE_ID ||
      frame->method != sonde_SessionMethod_SESSION_HELLO ||
      !frame_decode(frame, sonde_HelloRequest_fields, &hello, NULL)) {
    session_close(session, -EPROTO, "a session must begin with a hello");
  } else if (session->options.token && !token_matches(session->options.token, &hello.token)) {
    session_close(session, -EKEYREJECTED,
                  hello.token.size ? "the token is wrong; use a copy of the agent's token file"
                                   : "this agent needs a token; pass --token-file");
  } else if (hello.min_version > PROTOCOL_VERSION || hello.max_version < PROTOCOL_VERSION) {
    struct error error;
    error_format(&error,
                 "this agent speaks protocol version %d and the client %u to %u; upgrade the older",
                 PROTOCOL_VERSION, hello.min_version, hello.max_version);
    session_close(session, -EOPNOTSUPP, error.message);
  } else {
    log_debug("%s: call %u: session.Hello", session->peer, frame->id);
    session->state = SESSION_OPEN;
    hello_reply(session, frame);
  }
}
