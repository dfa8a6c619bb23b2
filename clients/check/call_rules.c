#include "check/requests.h"
#include "check/rules.h"

enum {
  ROUNDS = 8
};

static void calls_ping(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame reply;
  if (peer_open(&peer, trial) &&
      peer_await(&peer, peer_ask(&peer, request_ping()), sonde_Status_OK, &reply) &&
      (reply.size || reply.flags))
    trial_fail(trial, "the reply has %u bytes and flags %#x", reply.size, reply.flags);
}

static void calls_pipelined(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_open(&peer, trial))
    return;
  for (uint32_t i = 0; i < MIN(peer.hello.max_calls, LIMIT_CHECK_CALLS); i++) {
    struct frame request = trial_pick(trial, 0, 1) ? request_ping() : request_unknown(&peer);
    // Odd, distinct, in no order, and up to the highest that there is.
    request.id = trial_pick(trial, 1, UINT16_MAX) << 16 | (2 * i + 1);
    peer_ask(&peer, request);
  }
  peer_settle(&peer);
}

static void calls_reuse(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame ping = request_ping();
  ping.id = trial_pick(trial, 0, UINT32_MAX) | 1;
  bool goes_on = peer_open(&peer, trial);
  for (int i = 0; goes_on && i < ROUNDS; i++)
    goes_on = peer_expect(&peer, ping, sonde_Status_OK);
}

static void calls_unknown(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  bool goes_on = peer_open(&peer, trial);
  for (int i = 0; goes_on && i < ROUNDS; i++)
    goes_on = peer_expect(&peer, request_unknown(&peer), sonde_Status_UNIMPLEMENTED);
  if (goes_on)
    peer_settle(&peer);
}

static void calls_denied(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_open(&peer, trial))
    return;
  bool has_tried = false;
  for (enum harmless_method method = 0; method < HARMLESS_COUNT; method++) {
    struct frame request;
    if (request_is_allowed(&peer, method) || !request_find(&peer, method, &request))
      continue;
    has_tried = true;
    if (!peer_expect(&peer, request, sonde_Status_DENIED))
      return;
  }
  if (has_tried)
    peer_settle(&peer);
  else
    trial_skip(trial, "this session has every right that it could try");
}

static void calls_invalid(struct trial *trial) {
  // A cut varint, a field longer than its message, a wire type that does not exist, and field 0.
  static const char *const bodies[] = {"\x08\x80", "\x7a\x7f", "\x0f\x01", "\x02\x01"};
  AUTO_PEER struct peer peer = {0};
  struct frame request;
  bool goes_on = peer_open_for(&peer, trial, HARMLESS_READ_MODULE, &request);
  for (size_t i = 0; goes_on && i < ARRAY_SIZE(bodies); i++)
    goes_on = peer_expect(&peer, frame_with_body(request, bodies[i], 2), sonde_Status_INVALID);
  if (goes_on)
    peer_settle(&peer);
}

static void calls_new_fields(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  AUTO_BUFFER struct buffer body = {0};
  message_pad(&body, trial_pick(trial, 200, 2000));
  struct frame request;
  if (peer_open_for(&peer, trial, HARMLESS_READ_MODULE, &request))
    peer_expect(&peer, frame_with_body(request, body.data, body.size), sonde_Status_NOT_FOUND);
}

static void calls_late_frames(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame ping = request_ping(), reply;
  if (!peer_open(&peer, trial) ||
      !peer_await(&peer, peer_ask(&peer, ping), sonde_Status_OK, &reply))
    return;
  uint32_t count = trial_pick(trial, 0, UINT32_MAX);
  peer_queue(&peer, frame_of_call(request_unknown(&peer), 0, FRAME_EVENT));
  peer_queue(&peer, frame_with_body(frame_of_call(ping, reply.id, FRAME_DATA), &count, 4));
  peer_queue(&peer, frame_with_body(frame_of_call(ping, reply.id, FRAME_CREDIT), &count, 4));
  peer_queue(&peer, frame_of_call(ping, reply.id, FRAME_CANCEL));
  peer_queue(&peer, frame_of_call(ping, reply.id, FRAME_END));
  peer_settle(&peer);
}

// Asks for one stream more than the limit, and cancels them all in the same write, so that they
// cost the agent next to nothing. The order of its frames shows how many were open at each reply.
// Returns whether the limit was reached.
static bool reach_call_limit(struct peer *peer, struct frame list) {
  uint32_t most = peer->hello.max_calls, first_id = peer->next_id, open = 0;
  for (uint32_t i = 0; i <= most; i++)
    peer_ask(peer, list);
  for (uint32_t i = 0; i <= most; i++)
    peer_queue(peer, frame_of_call(list, first_id + 2 * i, FRAME_CANCEL));
  bool is_reached = false;
  struct frame frame;
  struct error room;
  while (peer->call_count && peer_next_in_session(peer, &frame)) {
    open -= frame.kind == FRAME_END;
    if (frame.kind != FRAME_REPLY)
      continue;
    if (frame.status != (open < most ? sonde_Status_OK : sonde_Status_EXHAUSTED))
      return trial_fail(peer->trial, "with %u of %u calls open, another got %s", open, most,
                        frame_describe_status(&frame, &room));
    is_reached |= open == most;
    open += !frame.status;
  }
  return is_reached;
}

static void calls_limit(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame list;
  if (!peer_open_for(&peer, trial, HARMLESS_LIST_PROCESSES, &list))
    return;
  if (peer.hello.max_calls > LIMIT_CHECK_CALLS)
    trial_skip(trial, "%u calls at once could crowd out other clients", peer.hello.max_calls);
  for (int i = 0; i < RACE_ATTEMPTS && trial->verdict == VERDICT_PASS; i++)
    if (reach_call_limit(&peer, list) && trial->verdict == VERDICT_PASS) {
      peer_settle(&peer);
      return;
    }
  trial_skip(trial, "the first calls were over before the last began");
}

static void expect_close_for_even_id(struct trial *trial, enum frame_kind kind) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_open(&peer, trial))
    return;
  peer_queue(&peer, frame_of_call(request_ping(), 2 * trial_pick(trial, 1, INT32_MAX), kind));
  peer_expect_close(&peer, sonde_Status_PROTOCOL);
}

static void calls_even_id(struct trial *trial) {
  expect_close_for_even_id(trial, FRAME_REQUEST);
}

static void calls_stray_reply(struct trial *trial) {
  expect_close_for_even_id(trial, FRAME_REPLY);
}

const struct rule call_rules[] = {
    {"calls.ping", "a ping gets an empty reply", calls_ping},
    {"calls.pipelined", "requests sent without waiting get one reply each", calls_pipelined},
    {"calls.reuse", "an id may be used again once its call is complete", calls_reuse},
    {"calls.unknown", "an unknown service or method gets UNIMPLEMENTED", calls_unknown},
    {"calls.denied", "a missing right gets DENIED", calls_denied},
    {"calls.invalid", "a body that does not decode gets INVALID", calls_invalid},
    {"calls.new-fields", "unknown fields are ignored", calls_new_fields},
    {"calls.late-frames", "unknown events, and frames for a call that is over, are ignored",
     calls_late_frames},
    {"calls.limit", "one call too many gets EXHAUSTED", calls_limit},
    {"calls.even-id", "a request with an even id closes the session", calls_even_id},
    {"calls.stray-reply", "a reply to nothing closes the session", calls_stray_reply},
    {0},
};
