// A connection that may break the protocol on purpose, and that holds the agent to it: each frame
// that arrives is compared with the calls that are open. A function that returns false has given
// the trial its verdict.
#pragma once

#include "check/trial.h"
#include "lib/transport.h"

// Limit: calls at once. Past it: `calls.limit` is skipped.
#define LIMIT_CHECK_CALLS 64U
// Limit: for the agent to let go of a descriptor or a call. Past it: the rule fails.
#define LIMIT_CHECK_SETTLE_MS 1000U

struct peer_call {
  struct frame request; // without its body
  bool is_streaming;
  uint64_t credit; // that the agent has left
};

struct peer {
  struct trial *trial;
  struct transport transport;
  sonde_HelloReply hello;
  struct buffer input, output;
  struct peer_call calls[2 * LIMIT_CHECK_CALLS];
  size_t call_count;
  uint32_t next_id;
  uint64_t deadline_ns, received_bytes;
  bool has_ended;
  bool withholds_credit; // otherwise data is paid back as it arrives
};

// Either may be given a zeroed peer, or one that is open. Only the second says hello.
bool peer_connect(struct peer *peer, struct trial *trial);
bool peer_open(struct peer *peer, struct trial *trial);
void peer_close(struct peer *peer);
#define AUTO_PEER CLEANUP(peer_close)

// Queues a frame that must get no answer.
void peer_queue(struct peer *peer, struct frame frame);
// Queues a request that must get one, and returns its id: a new one, unless it has its own.
uint32_t peer_ask(struct peer *peer, struct frame request);
// Queues a hello, padded to `size` bytes if that is not 0.
uint32_t peer_ask_hello(struct peer *peer, sonde_HelloRequest hello, size_t size);
// What a well-behaved client would say.
sonde_HelloRequest peer_usual_hello(const struct peer *peer);
// NULL once the call is complete.
struct peer_call *peer_find_call(struct peer *peer, uint32_t id);

// Sends the first `size` queued bytes now. Whatever waits for a frame sends the rest.
bool peer_send(struct peer *peer, size_t size);
// Sends the first queued byte, and a copy of `fd` with it.
bool peer_send_fd(struct peer *peer, int fd);

// The next reply, data, credit or end frame, which may be the session's last. Its body is valid
// until the peer is used again.
bool peer_next(struct peer *peer, struct frame *frame);
// The same, where the session has to go on.
bool peer_next_in_session(struct peer *peer, struct frame *frame);
// Waits for the reply to call `id`, which must have this status.
bool peer_await(struct peer *peer, uint32_t id, sonde_Status status, struct frame *reply);
// Waits for a successful reply to a hello, and keeps it.
bool peer_await_hello(struct peer *peer, uint32_t id);
// Makes a call, whose reply must have this status.
bool peer_expect(struct peer *peer, struct frame request, sonde_Status status);
// Waits until every call is complete, and then for a ping, so that no extra frame goes unseen.
bool peer_settle(struct peer *peer);

// `last` must be the session's last frame, with this status, and the connection must then close.
bool peer_judge_last(struct peer *peer, const struct frame *last, sonde_Status status);
// What has been queued must close the session with this status.
bool peer_expect_close(struct peer *peer, sonde_Status status);

static inline bool frame_is_last(const struct frame *frame) {
  return frame->kind == FRAME_END && !frame->id;
}

// A frame's status and its sentence, for a verdict.
const char *frame_describe_status(const struct frame *frame, struct error *room);
