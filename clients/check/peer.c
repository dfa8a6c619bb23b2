#include "check/peer.h"

#include "base/clock.h"
#include "check/frames.h"
#include <assert.h>
#include <errno.h>

// Limit: for the first byte through ssh or a command. Past it: the rule fails.
#define LIMIT_CHECK_LOGIN_MS 120000U
// Limit: what comes on one connection. Past it: the rule fails.
#define LIMIT_CHECK_RECEIVED_BYTES (64 * MIB)

static const char *status_name(unsigned status) {
  static const char *const names[] = {
      "OK",        "FAILED",   "INVALID",  "UNIMPLEMENTED", "UNAUTHENTICATED", "DENIED",
      "NOT_FOUND", "EXISTS",   "BUSY",     "EXHAUSTED",     "UNAVAILABLE",     "CANCELLED",
      "DEADLINE",  "PROTOCOL", "SHUTDOWN", "STALE"};
  _Static_assert(ARRAY_SIZE(names) == _sonde_Status_ARRAYSIZE, "schema");
  return status < ARRAY_SIZE(names) ? names[status] : "an unknown status";
}

const char *frame_describe_status(const struct frame *frame, struct error *room) {
  if (!frame->status)
    return "OK";
  frame_failure(frame, room->message, sizeof room->message);
  error_format(room, "%s (%s)", status_name(frame->status), room->message);
  return room->message;
}

// Only a rule's own steps renew the deadline, so an agent cannot prolong a trial by talking.
static void renew_deadline(struct peer *peer) {
  // Before the first byte, a person may be typing a password for ssh or sudo.
  bool is_logging_in = peer->transport.child && !peer->received_bytes;
  peer->deadline_ns =
      clock_now_ns() + (is_logging_in ? LIMIT_CHECK_LOGIN_MS : LIMIT_AGENT_SILENCE_MS) * NS_PER_MS;
}

bool peer_connect(struct peer *peer, struct trial *trial) {
  peer_close(peer);
  *peer = (struct peer){.trial = trial, .next_id = 1};
  struct error error;
  if (transport_open(trial->subject->address, &peer->transport, &error) < 0)
    return trial_fail(trial, "%s", error.message);
  renew_deadline(peer);
  return true;
}

bool peer_open(struct peer *peer, struct trial *trial) {
  return peer_connect(peer, trial) &&
         peer_await_hello(peer, peer_ask_hello(peer, peer_usual_hello(peer), 0));
}

void peer_close(struct peer *peer) {
  if (!peer->trial)
    return;
  transport_close(&peer->transport);
  buffer_free(&peer->input);
  buffer_free(&peer->output);
  peer->trial = NULL;
}

void peer_queue(struct peer *peer, struct frame frame) {
  frame_append(&peer->output, frame);
  renew_deadline(peer);
}

uint32_t peer_ask(struct peer *peer, struct frame request) {
  assert(peer->call_count < ARRAY_SIZE(peer->calls));
  if (!request.id) {
    request.id = peer->next_id;
    peer->next_id += 2;
  }
  peer_queue(peer, request);
  request.body = NULL;
  peer->calls[peer->call_count++] = (struct peer_call){request, .credit = STREAM_WINDOW_BYTES};
  return request.id;
}

sonde_HelloRequest peer_usual_hello(const struct peer *peer) {
  const char *token = peer->trial->subject->token;
  sonde_HelloRequest hello = {PROTOCOL_VERSION, PROTOCOL_VERSION, {(pb_size_t)strlen(token)}};
  memcpy(hello.token.bytes, token, hello.token.size);
  return hello;
}

uint32_t peer_ask_hello(struct peer *peer, sonde_HelloRequest hello, size_t size) {
  AUTO_BUFFER struct buffer body = {0};
  message_append(&body, sonde_HelloRequest_fields, &hello);
  if (size)
    message_pad(&body, size);
  peer->output.failed |= body.failed;
  return peer_ask(peer, frame_with_body(request_hello(), body.data, body.size));
}

struct peer_call *peer_find_call(struct peer *peer, uint32_t id) {
  for (size_t i = 0; i < peer->call_count; i++)
    if (peer->calls[i].request.id == id)
      return &peer->calls[i];
  return NULL;
}

static void receive_some(struct peer *peer) {
  uint8_t bytes[16 * KIB];
  ssize_t got = recv(peer->transport.fd, bytes, sizeof bytes, MSG_DONTWAIT);
  if (got <= 0) {
    peer->has_ended = got == 0 || (errno != EAGAIN && errno != EINTR);
    return;
  }
  buffer_append(&peer->input, bytes, (size_t)got);
  peer->received_bytes += (uint64_t)got;
}

static void send_some(struct peer *peer, size_t size) {
  ssize_t put = send(peer->transport.fd, peer->output.data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
  // After a failure, reading will find the end, and the last status.
  if (put >= 0 || (errno != EAGAIN && errno != EINTR))
    buffer_consume(&peer->output, put < 0 ? size : (size_t)put);
}

// Waits once, until bytes can come in or up to `size` can go out.
static bool exchange(struct peer *peer, size_t size) {
  uint64_t now_ns = clock_now_ns();
  if (peer->input.failed || peer->output.failed)
    return trial_fail(peer->trial, "the checker ran out of memory");
  if (now_ns >= peer->deadline_ns)
    return trial_fail(peer->trial, "the agent did not %s in time", size ? "read" : "answer");
  if (peer->received_bytes > LIMIT_CHECK_RECEIVED_BYTES)
    return trial_fail(peer->trial, "the agent sent more than %u MiB",
                      LIMIT_CHECK_RECEIVED_BYTES / MIB);
  struct pollfd ready = {peer->transport.fd, (short)(POLLIN | (size ? POLLOUT : 0))};
  poll(&ready, 1, (int)((peer->deadline_ns - now_ns) / NS_PER_MS) + 1);
  if (size)
    send_some(peer, size);
  if (ready.revents & ~POLLOUT)
    receive_some(peer);
  return true;
}

bool peer_send(struct peer *peer, size_t size) {
  size_t kept = peer->output.size - MIN(size, peer->output.size);
  while (peer->output.size > kept && !peer->has_ended)
    if (!exchange(peer, peer->output.size - kept))
      return false;
  if (peer->output.size > kept)
    buffer_consume(&peer->output, peer->output.size - kept);
  return true;
}

bool peer_send_fd(struct peer *peer, int fd) {
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
  memcpy(control, &(struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS},
         sizeof(struct cmsghdr));
  memcpy(control + CMSG_LEN(0), &fd, sizeof fd);
  struct msghdr message = {.msg_iov = &(struct iovec){peer->output.data, 1},
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = sizeof control};
  if (sendmsg(peer->transport.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) != 1)
    return trial_fail(peer->trial, "cannot pass a descriptor: %m");
  buffer_consume(&peer->output, 1);
  return true;
}

static bool read_frame(struct peer *peer, struct frame *frame) {
  int parsed;
  while (
      !(parsed = frame_parse(peer->input.data, peer->input.size, LIMIT_FRAME_BODY_BYTES, frame))) {
    if (peer->has_ended)
      return trial_fail(peer->trial, "the connection closed %s",
                        peer->input.size ? "within a frame" : "with no last status");
    if (!exchange(peer, peer->output.size))
      return false;
  }
  if (parsed < 0)
    return trial_fail(peer->trial, "the agent sent a frame of kind %u with %u bytes", frame->kind,
                      frame->size);
  // The bytes stay until the next read.
  buffer_consume(&peer->input, FRAME_HEADER_BYTES + frame->size);
  return true;
}

static bool follow_data(struct peer *peer, struct peer_call *call, const struct frame *data) {
  if (data->size > call->credit)
    return trial_fail(peer->trial, "call %u got %u bytes of data with %u of credit", data->id,
                      data->size, (unsigned)call->credit);
  if (peer->withholds_credit)
    call->credit -= data->size;
  else
    frame_append_credit(&peer->output, call->request, data->size);
  return true;
}

static bool follow_call(struct peer *peer, const struct frame *frame) {
  struct peer_call *call = peer_find_call(peer, frame->id);
  bool is_reply = frame->kind == FRAME_REPLY;
  const char *what = is_reply ? "a reply" : "a frame of a stream";
  if (!call)
    return trial_fail(peer->trial, "%s came for call %u, which is not open", what, frame->id);
  if (is_reply == call->is_streaming)
    return trial_fail(peer->trial, "%s came for call %u, which has %s reply", what, frame->id,
                      is_reply ? "had its" : "had no");
  if (frame->service != call->request.service || frame->method != call->request.method)
    return trial_fail(peer->trial, "%s names method %u of service %u, and its request %u of %u",
                      what, frame->method, frame->service, call->request.method,
                      call->request.service);
  if (frame->kind == FRAME_DATA)
    return follow_data(peer, call, frame);
  if (is_reply && frame->status && frame->flags & FRAME_FLAG_STREAM)
    return trial_fail(peer->trial, "a failed reply says that a stream follows");
  if (is_reply && frame->flags & FRAME_FLAG_STREAM)
    call->is_streaming = true;
  else if (frame->kind != FRAME_CREDIT)
    *call = peer->calls[--peer->call_count];
  return true;
}

static bool has_sentence(const struct frame *frame) {
  sonde_Failure failure;
  return frame_decode(frame, sonde_Failure_fields, &failure, NULL) && failure.message[0];
}

bool peer_next(struct peer *peer, struct frame *frame) {
  while (read_frame(peer, frame)) {
    if (frame->kind == FRAME_EVENT && frame->id)
      return trial_fail(peer->trial, "an event has the id %u", frame->id);
    if (frame->kind == FRAME_EVENT)
      continue;
    if (frame->kind == FRAME_REQUEST || frame->kind == FRAME_CANCEL)
      return trial_fail(peer->trial, "the agent made a call, which none of these methods does");
    if (frame->status && !has_sentence(frame))
      return trial_fail(peer->trial, "%s came with no sentence", status_name(frame->status));
    return frame_is_last(frame) || follow_call(peer, frame);
  }
  return false;
}

bool peer_next_in_session(struct peer *peer, struct frame *frame) {
  struct error room;
  return peer_next(peer, frame) &&
         (!frame_is_last(frame) || trial_fail(peer->trial, "the session was closed with %s",
                                              frame_describe_status(frame, &room)));
}

bool peer_await(struct peer *peer, uint32_t id, sonde_Status status, struct frame *reply) {
  do {
    if (!peer_next_in_session(peer, reply))
      return false;
  } while (reply->id != id);
  struct error room;
  return reply->status == status ||
         trial_fail(peer->trial, "method %u of service %u got %s, and not %s", reply->method,
                    reply->service, frame_describe_status(reply, &room), status_name(status));
}

bool peer_await_hello(struct peer *peer, uint32_t id) {
  struct frame reply;
  return peer_await(peer, id, sonde_Status_OK, &reply) &&
         (frame_decode(&reply, sonde_HelloReply_fields, &peer->hello, NULL) ||
          trial_fail(peer->trial, "the reply to hello does not decode"));
}

bool peer_expect(struct peer *peer, struct frame request, sonde_Status status) {
  struct frame reply;
  return peer_await(peer, peer_ask(peer, request), status, &reply);
}

bool peer_settle(struct peer *peer) {
  struct frame frame;
  while (peer->call_count)
    if (!peer_next_in_session(peer, &frame))
      return false;
  return peer_expect(peer, request_ping(), sonde_Status_OK);
}

bool peer_judge_last(struct peer *peer, const struct frame *last, sonde_Status status) {
  struct error room;
  if (!frame_is_last(last))
    return trial_fail(peer->trial, "the session went on, and call %u got %s", last->id,
                      frame_describe_status(last, &room));
  if (last->status != status)
    return trial_fail(peer->trial, "the session was closed with %s, and not %s",
                      frame_describe_status(last, &room), status_name(status));
  // A command between us and the agent, such as `cat`, may stay until its own input ends.
  if (peer->transport.child)
    shutdown(peer->transport.fd, SHUT_WR);
  while (!peer->has_ended && !peer->input.size)
    if (!exchange(peer, 0))
      return false;
  return !peer->input.size || trial_fail(peer->trial, "more came after the last status");
}

bool peer_expect_close(struct peer *peer, sonde_Status status) {
  // An agent that lets the fault pass answers this, so there is no timeout to wait for.
  peer_ask(peer, request_ping());
  struct frame frame;
  return peer_next(peer, &frame) && peer_judge_last(peer, &frame, status);
}
