// One client's conversation with the agent: bytes in, bytes out. It does no I/O and reads no
// clock; its owner moves the bytes and enforces the deadlines.
#pragma once

#include "base/buffer.h"
#include "session/registry.h"

// Limit: a session's unsent output. Past it: streams wait; at three times this, requests wait too.
#define LIMIT_SESSION_OUTPUT_BYTES (256 * KIB)

struct session_options {
  struct registry *registry;
  const char *peer; // who it is, for the log; copied
  uint32_t rights;
  const char *token; // borrowed; NULL if the transport has vouched for the peer
  // There is output to take, or the session has closed. Must not call into the session.
  void (*wake)(void *context);
  void *context;
  void (*close_fd)(int fd); // for a passed descriptor that no backend takes
};

enum session_state {
  SESSION_AWAITING_HELLO,
  SESSION_OPEN,
  SESSION_SHUTTING_DOWN, // its calls are draining
  SESSION_CLOSED,        // only its last output remains
};

struct sonde_session *session_new(const struct session_options *options);
// Closes the session. Its memory stays until the backends have completed its calls.
void session_free(struct sonde_session *session);
enum session_state session_state(const struct sonde_session *session);
const char *session_peer(const struct sonde_session *session);

// Queues bytes from the peer. Give more only when session_step has asked for them.
void session_receive(struct sonde_session *session, const void *bytes, size_t size);

// Takes over a descriptor that came with, or before, the bytes of the request that claims it.
void session_receive_fd(struct sonde_session *session, int fd);

enum session_step {
  SESSION_STEPPED,     // handled one frame
  SESSION_NEEDS_INPUT, // has no whole frame
  SESSION_BLOCKED,     // closed, or waiting for its output to be taken
};
enum session_step session_step(struct sonde_session *session);

// Exchanges the pending output for `*empty`, so that bytes being sent never move.
void session_take_output(struct sonde_session *session, struct buffer *empty);

// Tells the client and cancels its calls. A session with no calls closes at once; the others stay
// open, so that their clients can take the rest and name it.
void session_shut_down(struct sonde_session *session);
// With a sentence, the peer gets it as a last status.
void session_close(struct sonde_session *session, int error, const char *sentence);

// Fills in the functions for calls, streams and sessions.
void session_fill_host(struct sonde_host *host);
