// What the files of the session layer share with one another.
#pragma once

#include "base/list.h"
#include "proto/frame.h"
#include "session/session.h"

// Limit: a session's unsent output, for events. Past it: they are dropped and counted.
#define LIMIT_SESSION_EVENT_BYTES (1 * MIB)

struct sonde_session {
  struct session_options options;
  char peer[96];
  enum session_state state;
  unsigned references;  // the owner's, and one for each call
  bool streams_starved; // output was full, so streams are owed a `writable`
  struct buffer input, output;
  struct list calls, client_calls;
  uint32_t call_count, client_call_count, last_client_call_id;
  int passed_fds[LIMIT_PASSED_FDS]; // oldest first
  size_t passed_fd_count;
  int request_fd; // of the request being dispatched, or -1
  void *slots[LIMIT_SERVICES];
};

// output.c
void session_unref(struct sonde_session *session);
// To be called after appending to the output.
void session_wrote(struct sonde_session *session);
// Answers a request that never became a call.
void session_refuse(struct sonde_session *session, const struct frame *request, int error,
                    const char *format, ...) PRINTF_LIKE(4);

// hello.c
void session_hello(struct sonde_session *session, const struct frame *frame);

// call.c: calls from the client
struct sonde_call *call_new(struct sonde_session *session, const struct sonde_method *method,
                            const struct frame *request);
struct sonde_call *call_find(struct sonde_session *session, uint32_t id);
// Handles a data, credit, cancel or end frame. Returns NULL, or how the frame breaks the protocol.
const char *call_receive(struct sonde_call *call, const struct frame *frame);
void calls_cancel(struct sonde_session *session);
void calls_wake_writers(struct sonde_session *session);
void calls_fill_host(struct sonde_host *host);

// client_call.c: calls and events to the client
// Returns as call_receive does.
const char *client_call_receive_reply(struct sonde_session *session, const struct frame *frame);
void client_calls_abandon(struct sonde_session *session);
void client_calls_fill_host(struct sonde_host *host);
