#include "check/requests.h"
#include "check/rules.h"
#include <fcntl.h>

enum {
  SPLIT_REQUESTS = 12,
  LONGEST_PIECE_BYTES = 24,
};

static void frames_split(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_open(&peer, trial))
    return;
  for (int i = 0; i < SPLIT_REQUESTS; i++)
    peer_ask(&peer,
             i % 2 ? request_ping() : frame_with_body(request_unknown(&peer), "\x08\x01", 2));
  // The pause keeps most pieces apart on their way.
  while (peer.output.size && peer_send(&peer, trial_pick(trial, 1, LONGEST_PIECE_BYTES)))
    usleep(1000);
  peer_settle(&peer);
}

static void frames_flags(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame ping = request_ping();
  ping.flags = (uint8_t)(trial_pick(trial, 1, UINT8_MAX >> 2) << 2);
  if (peer_open(&peer, trial))
    peer_expect(&peer, ping, sonde_Status_OK);
}

static void frames_size(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  AUTO_BUFFER struct buffer body = {0};
  message_pad(&body, LIMIT_FRAME_BODY_BYTES);
  if (!peer_open(&peer, trial) ||
      !peer_expect(&peer, frame_with_body(request_ping(), body.data, body.size), sonde_Status_OK))
    return;
  if (peer.hello.max_body_bytes > LIMIT_FRAME_BODY_BYTES) {
    trial_skip(trial, "this agent takes bodies of %u bytes", peer.hello.max_body_bytes);
    return;
  }
  buffer_append_byte(&body, 0);
  peer_ask(&peer, frame_with_body(request_ping(), body.data, body.size));
  peer_expect_close(&peer, sonde_Status_PROTOCOL);
}

static void frames_kind(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_open(&peer, trial))
    return;
  peer_queue(&peer, (struct frame){.kind = (uint8_t)trial_pick(trial, FRAME_END + 1, UINT8_MAX)});
  peer_expect_close(&peer, sonde_Status_PROTOCOL);
}

static bool open_for_descriptors(struct peer *peer, struct trial *trial, int pipe_ends[2]) {
  const struct address *address = trial->subject->address;
  if (address && address->kind != ADDRESS_UNIX)
    return trial_skip(trial, "only a Unix socket carries descriptors");
  // After the connection, so that a private agent's process never has a copy.
  return peer_open(peer, trial) && (pipe2(pipe_ends, O_CLOEXEC) == 0 ||
                                    trial_fail(trial, "the checker cannot make a pipe: %m"));
}

static void close_pipe(int (*ends)[2]) {
  fd_close(&(*ends)[0]);
  fd_close(&(*ends)[1]);
}

static void descriptors_taken(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  CLEANUP(close_pipe) int ends[2] = {-1, -1};
  if (!open_for_descriptors(&peer, trial, ends))
    return;
  struct frame ping = request_ping();
  ping.flags = FRAME_FLAG_FD;
  peer_ask(&peer, ping);
  if (!peer_send_fd(&peer, ends[1]) || !peer_settle(&peer))
    return;
  fd_close(&ends[1]);
  // A child that the agent is starting for another client may have a copy for a moment.
  if (poll(&(struct pollfd){ends[0], POLLIN}, 1, LIMIT_CHECK_SETTLE_MS) != 1)
    trial_fail(trial, "the agent still has the descriptor after its reply");
}

static void descriptors_unclaimed(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  CLEANUP(close_pipe) int ends[2] = {-1, -1};
  if (!open_for_descriptors(&peer, trial, ends))
    return;
  for (unsigned i = 0; i < LIMIT_PASSED_FDS; i++) {
    peer_ask(&peer, request_ping());
    if (!peer_send_fd(&peer, ends[1]) || !peer_settle(&peer))
      return;
  }
  peer_ask(&peer, request_ping());
  if (peer_send_fd(&peer, ends[1]))
    peer_expect_close(&peer, sonde_Status_PROTOCOL);
}

const struct rule frame_rules[] = {
    {"frames.split", "frames may arrive cut anywhere", frames_split},
    {"frames.flags", "unknown flags are ignored", frames_flags},
    {"frames.size", "a body may have 65,536 bytes, and a larger one closes the session",
     frames_size},
    {"frames.kind", "an unknown kind closes the session", frames_kind},
    {"descriptors.taken", "a request takes its descriptor, which is closed if unused",
     descriptors_taken},
    {"descriptors.unclaimed", "8 descriptors may wait, and a ninth closes the session",
     descriptors_unclaimed},
    {0},
};
