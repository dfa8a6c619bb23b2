// The state of one JIT session in the agent, and the ways to act on its executor.
#pragma once

#include "backends/jit/system.h"
#include "base/buffer.h"
#include "base/list.h"
#include "sonde/backend.h"

extern const struct sonde_host *jit_host;
extern const struct sonde_backend *jit_service;

// How often memory, threads and deadlines are looked at.
enum {
  JIT_BUSY_WATCH_MS = 20,
  JIT_IDLE_WATCH_MS = 250,
};

enum jit_state {
  JIT_STARTING,
  JIT_RUNNING,
  JIT_DYING,  // the executor is about to die, and is sent nothing more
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

// The session of the call's connection. If none is running, fails the call and returns NULL.
struct jit_session *jit_session_for(struct sonde_call *call);
// Kills the executor, first asking for its stack if that explains the reason. The first reason
// stays.
void jit_session_kill(struct jit_session *session, sonde_JitEndReason reason, const char *format,
                      ...) PRINTF_LIKE(3);
// Sends the executor a packet, and watches it closely until it has answered.
void jit_session_send(struct jit_session *session, struct channel_header header, const void *body,
                      size_t size);
// Passes on what the executor has written, as far as the client has room.
void jit_session_flush(struct jit_session *session);

void **jit_session_slot(struct sonde_call *call);
void jit_session_close_fd(struct jit_session *session, int number);
void jit_session_watch_within(struct jit_session *session, uint64_t delay_ms);
void jit_session_await_death(struct jit_session *session);
void jit_session_watch_fd(struct jit_session *session, int number, uint32_t events);
