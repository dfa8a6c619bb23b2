// libsonde: a connection to an agent, with calls and streams on it. Single-threaded; nothing
// happens unless the caller is inside client_poll or one of the functions that wait.
#pragma once

#include "base/error.h"
#include "base/list.h"
#include "proto/frame.h"
#include "proto/session.pb.h"
#include <poll.h>
#include <signal.h>

// Limit: an agent's silence while the client awaits it. Past it: the client gives up, and keeps
// what it has.
#define LIMIT_AGENT_SILENCE_MS 20000U

struct client;

// The caller owns it, fills in the first part and keeps it until it is done or abandoned.
struct client_call {
  const char *service; // NULL for the session service
  uint16_t method;
  const pb_msgdesc_t *request_type, *reply_type, *end_type; // NULL for an empty message
  const void *request;
  void *reply, *end;
  // Set for a stream. It may not call into the client. A failure ends the call with that error.
  int (*received)(void *context, const uint8_t *data, size_t size);
  void *context;
  // May be NULL. A descriptor to give the agent a copy of; only a Unix socket can carry one.
  const int *passed_fd;

  bool has_replied, is_stream, is_done;
  int result; // once done: 0, or a negative errno that `error` explains
  struct error error;
  uint64_t upload_room; // how much client_upload may send now

  struct list link;
  struct frame header;
  uint32_t unacknowledged;
};

// Both may be NULL: with no address, a private agent is started.
int client_connect(const char *address, const char *token_file, struct client **connected,
                   struct error *error);
// Ends all calls, and waits for the transport's process. Accepts NULL.
void client_close(struct client *client);

static inline void client_close_indirect(struct client **client) {
  client_close(*client);
}

#define AUTO_CLIENT CLEANUP(client_close_indirect)

const sonde_HelloReply *client_hello(const struct client *client);
bool client_is_private(const struct client *client);
bool client_is_lost(const struct client *client);
bool client_saw_shutdown(const struct client *client);
uint64_t client_bytes_received(const struct client *client);
// Once a signal handler sets `*flag`, any wait gives the connection up.
void client_give_up_on(struct client *client, const volatile sig_atomic_t *flag);
// Ends every call with -ECONNRESET and this sentence.
void client_give_up(struct client *client, const char *sentence);

// Gets a request from the agent, and the name of its service. The frame is valid
// until it returns. It may make calls of its own and wait for them, during which it can be entered
// again. It must answer each request with client_reply or client_refuse, now or later.
typedef void client_handler(void *context, const char *service, const struct frame *frame);
// With no handler, requests are refused as unimplemented.
void client_on_request(struct client *client, client_handler *handler, void *context);
void client_reply(struct client *client, const struct frame *request, const pb_msgdesc_t *type,
                  const void *message);
void client_refuse(struct client *client, const struct frame *request, int error,
                   const char *sentence);

// Queues the request. A call that cannot be made is done at once.
void client_start(struct client *client, struct client_call *call);
// Asks the agent to finish the call soon. What it has produced still arrives.
void client_cancel(struct client *client, struct client_call *call);
// Cancels the call, if it is not done, and forgets it.
void client_abandon(struct client *client, struct client_call *call);
// Sends data on a stream; a size of 0 ends it.
void client_upload(struct client *client, struct client_call *call, const void *data, size_t size);

enum {
  CLIENT_POLL_OTHERS = 7
};

// Sends and receives, waiting up to `timeout_ms` (-1 for ever) or for one of the caller's other
// descriptors, whose `revents` are set.
void client_poll(struct client *client, struct pollfd *others, size_t other_count, int timeout_ms);
// For how long nothing has come from the agent.
uint64_t client_silence_ms(const struct client *client);
// For a caller's own loop around client_poll: pings an agent that has been silent for a while, and
// waits for the answer or gives up.
void client_probe_silence(struct client *client);

// These return the call's result. A call may take any time, but an agent that stays silent even
// when pinged is given up on.
int client_wait_for_reply(struct client *client, struct client_call *call);
int client_wait(struct client *client, struct client_call *call);
// Starts the call and waits until it is done.
int client_call(struct client *client, struct client_call *call);
