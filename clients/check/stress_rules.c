// Random traffic. Once a session is open its bytes are never random as a whole, as they could then
// spell a request that does something.
#include "check/requests.h"
#include "check/rules.h"

enum {
  BATCHES = 24,
  BATCH_FRAMES = 16,
  LONGEST_BODY_BYTES = 48,
  CONNECTIONS = 3,
  METHOD_OFFSET = 10,
};

static void queue_random(struct peer *peer) {
  struct trial *trial = peer->trial;
  uint8_t body[LONGEST_BODY_BYTES];
  size_t size = trial_pick(trial, 0, sizeof body);
  trial_fill(trial, body, size);
  struct frame frame = request_unknown(peer);
  switch (trial_pick(trial, 0, 5)) {
  case 0:
    frame = request_ping();
    break;
  case 1:
    request_find(peer, HARMLESS_GET_STATUS, &frame);
    break;
  case 2:
  case 3:
    request_find(peer, HARMLESS_READ_MODULE, &frame);
    break;
  case 4:
    // For a call that was never made.
    frame.kind = (uint8_t)trial_pick(trial, FRAME_EVENT, FRAME_END);
    frame.id = frame.kind == FRAME_EVENT ? 0 : trial_pick(trial, INT32_MAX, UINT32_MAX);
    peer_queue(peer, frame_with_body(frame, body, size));
    return;
  default:
    break;
  }
  frame.flags = (uint8_t)trial_pick(trial, 0, UINT8_MAX);
  peer_ask(peer, frame_with_body(frame, body, size));
}

static void stress_requests(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  bool goes_on = peer_open(&peer, trial);
  for (int batch = 0; goes_on && batch < BATCHES; batch++) {
    for (int i = 0; i < BATCH_FRAMES; i++)
      queue_random(&peer);
    goes_on =
        peer_send(&peer, trial_pick(trial, 0, (uint32_t)peer.output.size)) && peer_settle(&peer);
  }
}

static void stress_garbage(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  for (int i = 0; i < CONNECTIONS && peer_connect(&peer, trial); i++) {
    // Enough for any first frame that the agent would wait for, and never a hello.
    uint8_t garbage[FRAME_HEADER_BYTES + LIMIT_HELLO_BODY_BYTES];
    trial_fill(trial, garbage, sizeof garbage);
    garbage[METHOD_OFFSET] |= 0x80;
    buffer_append(&peer.output, garbage, sizeof garbage);
    if (!peer_expect_close(&peer, sonde_Status_PROTOCOL))
      return;
  }
}

static void stress_vanish(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  for (int i = 0; i < CONNECTIONS; i++) {
    if (!peer_open(&peer, trial))
      return;
    struct frame request = request_ping();
    request_find(&peer, HARMLESS_LIST_PROCESSES, &request);
    peer_ask(&peer, request);
    peer_ask(&peer, frame_with_body(request_unknown(&peer), "\x08\x01", 2));
    if (!peer_send(&peer, peer.output.size - trial_pick(trial, 1, FRAME_HEADER_BYTES + 1)))
      return;
  }
  if (peer_open(&peer, trial))
    peer_settle(&peer);
}

static void session_bystander(struct trial *trial) {
  struct client_call ping = {.method = sonde_SessionMethod_SESSION_PING};
  if (client_call(trial->subject->bystander, &ping) < 0)
    trial_fail(trial, "%s", ping.error.message);
}

static void session_shutdown(struct trial *trial) {
  trial_skip(trial, "the agent would have to stop");
}

const struct rule stress_rules[] = {
    {"stress.requests", "random requests get one reply each", stress_requests},
    {"stress.garbage", "random bytes instead of a hello close the session", stress_garbage},
    {"stress.vanish", "clients that leave within a frame do not keep the next one out",
     stress_vanish},
    {"session.shutdown", "a shutdown is announced, and ends each call", session_shutdown},
    {"session.bystander", "a session that was open throughout is still served", session_bystander},
    {0},
};
