#include "backends/jit/session.h"

#include "backends/jit/ending.h"
#include "backends/jit/jit.h"
#include "backends/jit/settings.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "proto/frame.h"
#include "proto/record.h"
#include "stream/pump.h"
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>

// Limit: sessions at once. Past it: refused.
#define LIMIT_JIT_SESSIONS 64U
// Limit: for an executor that is being killed to report its stack. Past it: it is killed.
#define LIMIT_JIT_LAST_WORDS_MS 2000U

enum {
  // How often memory, threads and deadlines are looked at.
  BUSY_WATCH_MS = 20,
  IDLE_WATCH_MS = 250,
  // A stack, and the reply that may have come before it.
  LAST_PACKETS = 80,
};

const struct sonde_host *jit_host;
static unsigned session_count;

static void **session_slot(struct sonde_call *call) {
  return jit_host->session_slot(jit_host->call_session(call), &jit_backend);
}

struct jit_session *jit_session_for(struct sonde_call *call) {
  struct jit_session *session = *session_slot(call);
  if (session && session->state != JIT_EXITED)
    return session;
  if (session)
    jit_host->fail(call, -ESTALE, "the JIT session has ended: %s", session->end.message);
  else
    jit_host->fail(call, -ESTALE, "no JIT session is open on this connection; call Open");
  return NULL;
}

static void session_close_fd(struct jit_session *session, int number) {
  if (session->fd_jobs[number])
    jit_host->job_stop(session->fd_jobs[number]);
  jit_system_close(&session->executor.fds[number]);
}

static void session_free(struct jit_session *session) {
  for (int i = 0; i < EXECUTOR_FD_COUNT; i++) {
    session_close_fd(session, i);
    jit_host->job_free(session->fd_jobs[i]);
  }
  jit_host->job_free(session->watch_job);
  buffer_free(&session->input);
  buffer_free(&session->output);
  free(session);
  session_count--;
}

static void session_watch_within(struct jit_session *session, uint64_t delay_ms) {
  uint64_t time_ns = clock_now_ns() + delay_ms * NS_PER_MS;
  if (time_ns < session->watch_ns) {
    session->watch_ns = time_ns;
    jit_host->job_at(session->watch_job, time_ns);
  }
}

static void session_await_death(struct jit_session *session) {
  if (session->state >= JIT_DOOMED)
    return;
  session->state = JIT_DOOMED;
  session->kill_ns = clock_now_ns() + LIMIT_JIT_LAST_WORDS_MS * NS_PER_MS;
}

void jit_session_doom(struct jit_session *session, sonde_JitEndReason reason, const char *format,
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
  session_await_death(session);
  // The executor treats SIGXCPU as it does a crash.
  jit_system_signal(&session->executor,
                    reason == sonde_JitEndReason_JIT_END_DEADLINE ? SIGXCPU : SIGKILL);
}

static void session_watch_fd(struct jit_session *session, int number, uint32_t events) {
  if (jit_host->job_watch(session->fd_jobs[number], session->executor.fds[number], events, false) <
      0)
    jit_session_doom(session, sonde_JitEndReason_JIT_END_FAILED, "the agent ran out of memory");
}

void jit_session_send(struct jit_session *session, struct channel_header header, const void *body,
                      size_t size) {
  ssize_t put = jit_system_send(&session->executor, &header, body, size);
  // If its end is closed, the executor is most likely dead, and its wait status will say why.
  if (put == -EPIPE || put == -ECONNRESET || put == -EBADF)
    session_await_death(session);
  else if (put < 0)
    jit_session_doom(session, sonde_JitEndReason_JIT_END_FAILED,
                     "cannot send the executor a request: %s", strerror((int)-put));
  session_watch_within(session, BUSY_WATCH_MS);
}

static void session_check_limits(struct jit_session *session, uint64_t now_ns) {
  struct executor_usage usage = jit_system_usage(&session->executor);
  if (usage.resident_bytes > session->limits.memory_bytes)
    jit_session_doom(session, sonde_JitEndReason_JIT_END_MEMORY_LIMIT,
                     "the JIT code went past its memory limit of %" PRIu64
                     " MiB (the agent's SONDE_JIT_MEMORY_MIB)",
                     session->limits.memory_bytes / MIB);
  else if (usage.threads > session->limits.threads)
    jit_session_doom(
        session, sonde_JitEndReason_JIT_END_PROCESS_LIMIT,
        "the JIT code went past its limit of %u threads (the agent's SONDE_JIT_THREADS)",
        session->limits.threads);
  else if (session->state == JIT_RUNNING)
    jit_relay_check_deadlines(session, now_ns);
}

static void session_watch(void *context) {
  struct jit_session *session = context;
  uint64_t now_ns = clock_now_ns();
  if (now_ns < session->kill_ns)
    session_check_limits(session, now_ns);
  else if (session->state == JIT_STARTING)
    jit_session_doom(session, sonde_JitEndReason_JIT_END_FAILED, "the executor did not start");
  else if (session->executor.fds[CHANNEL_FD] < 0)
    jit_session_doom(session, sonde_JitEndReason_JIT_END_FAILED,
                     "the JIT code closed the executor's descriptor %d", CHANNEL_FD);
  else
    jit_system_signal(&session->executor, SIGKILL);
  session->watch_ns = UINT64_MAX;
  session_watch_within(session, list_is_empty(&session->active) ? IDLE_WATCH_MS : BUSY_WATCH_MS);
}

static void session_feed(void *context) {
  struct jit_session *session = context;
  struct buffer *input = &session->input;
  ssize_t put =
      input->size ? jit_system_write(session->executor.fds[STDIN_FILENO], input->data, input->size)
                  : 0;
  if (put > 0) {
    buffer_consume(input, (size_t)put);
    jit_host->stream_grant(session->call, (size_t)put);
  }
  if ((put < 0 && put != -EAGAIN) || input->failed || (session->input_ended && !input->size))
    session_close_fd(session, STDIN_FILENO);
  else if (input->size)
    session_watch_fd(session, STDIN_FILENO, POLLOUT);
}

static void session_received(void *context, const uint8_t *data, size_t size) {
  struct jit_session *session = context;
  if (session->executor.fds[STDIN_FILENO] < 0)
    return;
  session->input_ended = !data;
  buffer_append(&session->input, data, size);
  session_feed(session);
}

static void session_read_output(struct jit_session *session, int number) {
  static uint8_t bytes[64 * KIB]; // all that a pipe holds
  ssize_t got = jit_system_read(session->executor.fds[number], bytes, sizeof bytes);
  if (got > 0) {
    record_append(&session->output,
                  number == STDOUT_FILENO ? sonde_JitRecord_JIT_RECORD_STDOUT
                                          : sonde_JitRecord_JIT_RECORD_STDERR,
                  bytes, (size_t)got);
    jit_host->job_at(session->fd_jobs[number], 0);
  } else if (got != -EAGAIN || session->state == JIT_EXITED) {
    session_close_fd(session, number);
  } else {
    session_watch_fd(session, number, POLLIN);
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

static void session_finish(struct jit_session *session) {
  *session_slot(session->call) = NULL;
  if (!session->has_replied)
    jit_host->fail(session->call, -ENODEV, "%s", session->end.message);
  else if (session->output.failed)
    jit_host->fail(session->call, -ENOMEM, "the agent ran out of memory for the code's output");
  else
    jit_host->stream_end(session->call, &session->end);
  if (session->terminate_call)
    jit_host->reply(session->terminate_call, NULL);
  session_free(session);
}

static void session_relay_output(void *context) {
  struct jit_session *session = context;
  jit_session_flush(session);
  const int *fds = session->executor.fds;
  if (session->state == JIT_EXITED &&
      (!session->has_replied ||
       (!session->output.size && fds[STDOUT_FILENO] < 0 && fds[STDERR_FILENO] < 0)))
    session_finish(session);
}

static bool session_take_greeting(struct jit_session *session, const struct channel_packet *packet,
                                  size_t size) {
  sonde_JitInfo info;
  if (packet->header.error) {
    jit_session_doom(session, sonde_JitEndReason_JIT_END_FAILED, "%s", (const char *)packet->body);
    return true;
  }
  if (!message_decode(packet->body, size, sonde_JitInfo_fields, &info))
    return false;
  session->state = JIT_RUNNING;
  session->kill_ns = UINT64_MAX;
  session->has_replied = true;
  jit_host->reply(session->call, &info);
  jit_session_flush(session);
  jit_relay_advance(session);
  return true;
}

static bool session_take(struct jit_session *session, const struct channel_packet *packet,
                         size_t size) {
  sonde_JitEnd *end = &session->end;
  switch (packet->header.kind) {
  case CHANNEL_DYING:
    session_await_death(session);
    end->signal = packet->header.size < NSIG ? packet->header.size : 0;
    TEXT_COPY(session->last_words, (const char *)packet->body);
    text_make_printable(session->last_words);
    return true;
  case CHANNEL_FRAME:
    if (end->frames_count == ARRAY_SIZE(end->frames))
      return false;
    sonde_JitFrame *frame = &end->frames[end->frames_count++];
    frame->address = packet->header.address;
    TEXT_COPY(frame->name, (const char *)packet->body);
    text_make_printable(frame->name);
    return true;
  case CHANNEL_ROOT:
    end->stack_is_whole = true;
    return true;
  default:
    if (session->state == JIT_STARTING)
      return packet->header.kind == CHANNEL_REPLY && session_take_greeting(session, packet, size);
    return !session->has_replied || jit_relay_receive(session, packet, size);
  }
}

// Returns false if there was no packet.
static bool session_read_packet(struct jit_session *session) {
  static struct channel_packet packet;
  ssize_t got = jit_system_read(session->executor.fds[CHANNEL_FD], &packet,
                                sizeof packet.header + CHANNEL_BODY_BYTES);
  // A peer that dies with a request unread gives one ECONNRESET, ahead of its last packets.
  if (got == -EAGAIN || got == -ECONNRESET)
    return got == -ECONNRESET;
  if (got <= 0) {
    session_close_fd(session, CHANNEL_FD);
    session_await_death(session);
    return false;
  }
  size_t size = (size_t)got - MIN((size_t)got, sizeof packet.header);
  packet.body[size] = 0;
  if ((size_t)got >= sizeof packet.header && session_take(session, &packet, size))
    return true;
  jit_session_doom(session, sonde_JitEndReason_JIT_END_FAILED,
                   "the executor sent the agent nonsense; the JIT code has most likely overwritten "
                   "its memory or written to its descriptor %d",
                   CHANNEL_FD);
  session_close_fd(session, CHANNEL_FD);
  return false;
}

static void session_listen(void *context) {
  struct jit_session *session = context;
  session_read_packet(session);
  if (session->executor.fds[CHANNEL_FD] >= 0)
    session_watch_fd(session, CHANNEL_FD, POLLIN);
}

static void session_explain(struct jit_session *session, int status) {
  sonde_JitEnd *end = &session->end;
  end->code = WIFEXITED(status) ? (uint32_t)WEXITSTATUS(status) : 0;
  // A signal that the executor has reported comes before any that cut its report short.
  end->signal = WIFSIGNALED(status) ? end->signal ?: (uint32_t)WTERMSIG(status) : 0;
  if (session->has_reason)
    return;
  if (!session->has_replied) {
    snprintf(end->message, sizeof end->message,
             "sonde-executor ended at its start, with status %u and signal %u; run it on the "
             "agent's machine to see whether its libraries are there",
             end->code, end->signal);
  } else if (session->terminate_call && !status) {
    end->reason = sonde_JitEndReason_JIT_END_TERMINATED;
    TEXT_COPY(end->message, "the client terminated the JIT session");
  } else {
    jit_ending_explain(end, &session->limits, session->last_words);
  }
}

static void session_status_changed(void *context, uint32_t pid, int status) {
  struct jit_session *session = context;
  if (!WIFEXITED(status) && !WIFSIGNALED(status))
    return;
  // From here on the pid may be another's, and must get no signal.
  session->executor.pid = 0;
  for (int i = 0; i < LAST_PACKETS && session_read_packet(session);)
    i++;
  session->state = JIT_EXITED;
  session_explain(session, status);
  log_line(LOG_LEVEL_AUDIT, "executor %u: %s", pid, session->end.message);
  session_close_fd(session, CHANNEL_FD);
  session_close_fd(session, STDIN_FILENO);
  jit_host->job_stop(session->watch_job);
  jit_session_flush(session);
  jit_relay_abandon(session, jit_ending_error(&session->end), session->end.message);
  session_relay_output(session);
}

static void session_cancelled(void *context) {
  jit_session_doom(context, sonde_JitEndReason_JIT_END_TERMINATED,
                   "the JIT session was cancelled, by its client or by the agent's shutdown");
}

static struct jit_session *session_new(struct sonde_call *call) {
  static void (*const jobs[EXECUTOR_FD_COUNT])(void *) = {session_feed, session_relay_output,
                                                          session_relay_output, session_listen};
  struct jit_session *session = calloc(1, sizeof *session);
  if (!session)
    return NULL;
  session_count++;
  session->call = call;
  session->watch_ns = UINT64_MAX;
  session->kill_ns = clock_now_ns() + LIMIT_HELLO_MS * NS_PER_MS;
  list_init(&session->queued);
  list_init(&session->active);
  list_init(&session->compiles);
  session->watch_job = jit_host->job_new(session_watch, session);
  bool is_whole = session->watch_job;
  for (int i = 0; i < EXECUTOR_FD_COUNT; i++) {
    session->executor.fds[i] = -1;
    session->fd_jobs[i] = jit_host->job_new(jobs[i], session);
    is_whole = is_whole && session->fd_jobs[i];
  }
  if (is_whole)
    return session;
  session_free(session);
  return NULL;
}

static int session_start(struct sonde_call *call, const sonde_JitOpen *request,
                         struct error *error) {
  static const struct sonde_call_observer observer = {session_cancelled, session_relay_output,
                                                      session_received};
  if (*session_slot(call))
    return ERROR(error, -EEXIST, "this connection already has a JIT session");
  if (session_count >= LIMIT_JIT_SESSIONS)
    return ERROR(error, -EBUSY, "the agent already has %u JIT sessions, its limit",
                 LIMIT_JIT_SESSIONS);
  struct executor_settings settings;
  int result = jit_settings_read(&settings, error);
  if (result < 0)
    return result;
  settings.line_buffered = request->line_buffered;
  if (request->deadline_ms)
    settings.limits.deadline_ms = MIN(settings.limits.deadline_ms, request->deadline_ms);

  struct jit_session *session = session_new(call);
  if (!session)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  result = jit_system_start(&session->executor, session_status_changed, session, error);
  if (result < 0) {
    session_free(session);
    return result;
  }
  session->limits = settings.limits;
  *session_slot(call) = session;
  jit_host->observe(call, &observer, session);
  jit_session_send(session, (struct channel_header){CHANNEL_REQUEST, sonde_JitMethod_JIT_OPEN},
                   &settings, sizeof settings);
  session_watch_fd(session, CHANNEL_FD, POLLIN);
  return 0;
}

void jit_session_open(struct sonde_call *call, const void *request) {
  struct error error;
  int result = session_start(call, request, &error);
  if (result < 0)
    jit_host->fail(call, result, "%s", error.message);
}
