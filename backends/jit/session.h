// One JIT session in the agent. session.c has its life: the executor's start, standard streams,
// limits and end. relay.c carries its requests.
#pragma once

#include "backends/jit/system.h"
#include "base/buffer.h"
#include "base/list.h"
#include "sonde/backend.h"

extern const struct sonde_host *jit_host;

enum jit_state {
  JIT_STARTING,
  JIT_RUNNING,
  JIT_DOOMED, // the executor is about to die, and is sent nothing more
  JIT_EXITED, // its last output is on the way to the client
};

struct jit_session {
  struct sonde_call *call; // Open
  enum jit_state state;
  bool has_replied, has_reason, input_ended;
  struct executor executor;
  struct sonde_job *fd_jobs[EXECUTOR_FD_COUNT], *watch_job;
  uint64_t watch_ns, kill_ns;
  sonde_JitLimits limits;
  struct buffer input, output;
  sonde_JitEnd end;
  char last_words[256];

  struct list queued, active; // operations, oldest first
  struct list compiles;       // that wait for the client, oldest first
  uint64_t last_serial;       // of the operations sent and compiles received
  struct sonde_call *terminate_call;
};

void jit_session_open(struct sonde_call *call, const void *request);
// The session of the call's connection. If none is running, fails the call and returns NULL.
struct jit_session *jit_session_for(struct sonde_call *call);
// Kills the executor, first asking for its stack if that explains the reason. The first reason
// stays.
void jit_session_doom(struct jit_session *session, sonde_JitEndReason reason, const char *format,
                      ...) PRINTF_LIKE(3);
// Sends the executor a packet, and watches it closely until it has answered.
void jit_session_send(struct jit_session *session, struct channel_header header, const void *body,
                      size_t size);
// Passes on what the executor has written, as far as the client has room.
void jit_session_flush(struct jit_session *session);

void jit_relay_request(struct sonde_call *call, const struct sonde_method *method,
                       const void *request);
// Takes a CHANNEL_REPLY or CHANNEL_COMPILE. False if the executor had no business sending it.
bool jit_relay_receive(struct jit_session *session, const struct channel_packet *packet,
                       size_t size);
// Sends the next request, if the executor is ready for one.
void jit_relay_advance(struct jit_session *session);
void jit_relay_check_deadlines(struct jit_session *session, uint64_t now_ns);
// Fails every request, and forgets the compiles.
void jit_relay_abandon(struct jit_session *session, int error, const char *sentence);
