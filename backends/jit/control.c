#include "backends/jit/control.h"

#include "base/clock.h"
#include "base/text.h"
#include "proto/record.h"
#include "stream/pump.h"
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

// Limit: for an executor that is being killed to report its stack. Past it: it is killed.
#define LIMIT_JIT_LAST_WORDS_MS 2000U

const struct sonde_host *jit_host;
const struct sonde_backend *jit_service;

void **jit_session_slot(struct sonde_call *call) {
  return jit_host->session_slot(jit_host->call_session(call), jit_service);
}

struct jit_session *jit_session_for(struct sonde_call *call) {
  struct jit_session *session = *jit_session_slot(call);
  if (session && session->state != JIT_EXITED)
    return session;
  if (session)
    jit_host->fail(call, -ESTALE, "the JIT session has ended: %s", session->end.message);
  else
    jit_host->fail(call, -ESTALE, "no JIT session is open on this connection; call Open");
  return NULL;
}

void jit_session_close_fd(struct jit_session *session, int number) {
  if (session->fd_jobs[number])
    jit_host->job_stop(session->fd_jobs[number]);
  jit_system_close(&session->executor.fds[number]);
}

void jit_session_watch_within(struct jit_session *session, uint64_t delay_ms) {
  uint64_t time_ns = clock_now_ns() + delay_ms * NS_PER_MS;
  if (time_ns < session->watch_ns) {
    session->watch_ns = time_ns;
    jit_host->job_at(session->watch_job, time_ns);
  }
}

void jit_session_await_death(struct jit_session *session) {
  if (session->state >= JIT_DYING)
    return;
  session->state = JIT_DYING;
  session->kill_ns = clock_now_ns() + LIMIT_JIT_LAST_WORDS_MS * NS_PER_MS;
}

void jit_session_kill(struct jit_session *session, sonde_JitEndReason reason, const char *format,
                      ...) {
  if (session->state == JIT_EXITED)
    return;
  if (!session->has_reason) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(session->end.message, sizeof session->end.message, format, arguments);
    va_end(arguments);
    text_make_printable(session->end.message);
    session->end.reason = reason;
    session->has_reason = true;
  }
  jit_session_await_death(session);
  // The executor treats SIGXCPU as it does a crash.
  jit_system_signal(&session->executor,
                    reason == sonde_JitEndReason_JIT_END_DEADLINE ? SIGXCPU : SIGKILL);
}

void jit_session_watch_fd(struct jit_session *session, int number, uint32_t events) {
  if (jit_host->job_watch(session->fd_jobs[number], session->executor.fds[number], events, false) <
      0)
    jit_session_kill(session, sonde_JitEndReason_JIT_END_FAILED, "the agent ran out of memory");
}

void jit_session_send(struct jit_session *session, struct channel_header header, const void *body,
                      size_t size) {
  ssize_t put = jit_system_send(&session->executor, &header, body, size);
  // If its end is closed, the executor is most likely dead, and its wait status will say why.
  if (put == -EPIPE || put == -ECONNRESET || put == -EBADF)
    jit_session_await_death(session);
  else if (put < 0)
    jit_session_kill(session, sonde_JitEndReason_JIT_END_FAILED,
                     "cannot send the executor a request: %s", strerror((int)-put));
  jit_session_watch_within(session, JIT_BUSY_WATCH_MS);
}

static void session_read_output(struct jit_session *session, int number) {
  uint8_t bytes[64 * KIB]; // all that a pipe holds
  ssize_t got = jit_system_read(session->executor.fds[number], bytes, sizeof bytes);
  if (got > 0) {
    record_append(&session->output,
                  number == STDOUT_FILENO ? sonde_JitRecord_JIT_RECORD_STDOUT
                                          : sonde_JitRecord_JIT_RECORD_STDERR,
                  bytes, (size_t)got);
    jit_host->job_at(session->fd_jobs[number], 0);
  } else if (got != -EAGAIN || session->state == JIT_EXITED) {
    jit_session_close_fd(session, number);
  } else {
    jit_session_watch_fd(session, number, POLLIN);
  }
}

// The pipes are read only while the client keeps up, so a slow client slows the code.
void jit_session_flush(struct jit_session *session) {
  if (!session->has_replied || !stream_flush(jit_host, session->call, &session->output))
    return;
  for (int number = STDOUT_FILENO; number <= STDERR_FILENO; number++)
    if (session->executor.fds[number] >= 0)
      session_read_output(session, number);
  stream_flush(jit_host, session->call, &session->output);
}
