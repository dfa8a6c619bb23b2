#include "backends/jit/session.h"

#include "backends/jit/ending.h"
#include "backends/jit/relay.h"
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

enum {
  // A stack, and the reply that may have come before it.
  LAST_PACKETS = 80,
};

static unsigned session_count;

static void session_free(struct jit_session *session) {
  for (int i = 0; i < EXECUTOR_FD_COUNT; i++) {
    jit_session_close_fd(session, i);
    jit_host->job_free(session->fd_jobs[i]);
  }
  jit_host->job_free(session->watch_job);
  buffer_free(&session->input);
  buffer_free(&session->output);
  free(session);
  session_count--;
}

static void session_check_limits(struct jit_session *session, uint64_t now_ns) {
  struct executor_usage usage = jit_system_usage(&session->executor);
  if (usage.resident_bytes > session->limits.memory_bytes)
    jit_session_kill(session, sonde_JitEndReason_JIT_END_MEMORY_LIMIT,
                     "the JIT code went past its memory limit of %" PRIu64
                     " MiB (the agent's SONDE_JIT_MEMORY_MIB)",
                     session->limits.memory_bytes / MIB);
  else if (usage.threads > session->limits.threads)
    jit_session_kill(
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
    jit_session_kill(session, sonde_JitEndReason_JIT_END_FAILED, "the executor did not start");
  else if (session->executor.fds[CHANNEL_FD] < 0)
    jit_session_kill(session, sonde_JitEndReason_JIT_END_FAILED,
                     "the JIT code closed the executor's descriptor %d", CHANNEL_FD);
  else
    jit_system_signal(&session->executor, SIGKILL);
  session->watch_ns = UINT64_MAX;
  jit_session_watch_within(session,
                           list_is_empty(&session->active) ? JIT_IDLE_WATCH_MS : JIT_BUSY_WATCH_MS);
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
    jit_session_close_fd(session, STDIN_FILENO);
  else if (input->size)
    jit_session_watch_fd(session, STDIN_FILENO, POLLOUT);
}

static void session_received(void *context, const uint8_t *data, size_t size) {
  struct jit_session *session = context;
  if (session->executor.fds[STDIN_FILENO] < 0)
    return;
  session->input_ended = !data;
  buffer_append(&session->input, data, size);
  session_feed(session);
}

static void session_finish(struct jit_session *session) {
  *jit_session_slot(session->call) = NULL;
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
    jit_session_kill(session, sonde_JitEndReason_JIT_END_FAILED, "%s", (const char *)packet->body);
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
    jit_session_await_death(session);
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
  struct channel_packet packet;
  ssize_t got = jit_system_read(session->executor.fds[CHANNEL_FD], &packet,
                                sizeof packet.header + CHANNEL_BODY_BYTES);
  // A peer that dies with a request unread gives one ECONNRESET, ahead of its last packets.
  if (got == -EAGAIN || got == -ECONNRESET)
    return got == -ECONNRESET;
  if (got <= 0) {
    jit_session_close_fd(session, CHANNEL_FD);
    jit_session_await_death(session);
    return false;
  }
  size_t size = (size_t)got - MIN((size_t)got, sizeof packet.header);
  packet.body[size] = 0;
  if ((size_t)got >= sizeof packet.header && session_take(session, &packet, size))
    return true;
  jit_session_kill(session, sonde_JitEndReason_JIT_END_FAILED,
                   "the executor sent the agent nonsense; the JIT code has most likely overwritten "
                   "its memory or written to its descriptor %d",
                   CHANNEL_FD);
  jit_session_close_fd(session, CHANNEL_FD);
  return false;
}

static void session_listen(void *context) {
  struct jit_session *session = context;
  session_read_packet(session);
  if (session->executor.fds[CHANNEL_FD] >= 0)
    jit_session_watch_fd(session, CHANNEL_FD, POLLIN);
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
  jit_session_close_fd(session, CHANNEL_FD);
  jit_session_close_fd(session, STDIN_FILENO);
  jit_host->job_stop(session->watch_job);
  jit_session_flush(session);
  jit_relay_abandon(session, jit_ending_error(&session->end), session->end.message);
  session_relay_output(session);
}

static void session_cancelled(void *context) {
  jit_session_kill(context, sonde_JitEndReason_JIT_END_TERMINATED,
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
  if (*jit_session_slot(call))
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
  *jit_session_slot(call) = session;
  jit_host->observe(call, &observer, session);
  jit_session_send(session, (struct channel_header){CHANNEL_REQUEST, sonde_JitMethod_JIT_OPEN},
                   &settings, sizeof settings);
  jit_session_watch_fd(session, CHANNEL_FD, POLLIN);
  return 0;
}

void jit_session_open(struct sonde_call *call, const void *request) {
  struct error error;
  int result = session_start(call, request, &error);
  if (result < 0)
    jit_host->fail(call, result, "%s", error.message);
}
