// A session's output, and the memory that it shares with its unfinished calls.
#include "session/internal.h"

#include "base/log.h"
#include <stdarg.h>
#include <stdio.h>

void session_unref(struct sonde_session *session) {
  if (--session->references)
    return;
  buffer_free(&session->input);
  buffer_free(&session->output);
  free(session);
}

void session_wrote(struct sonde_session *session) {
  if (session->output.size >= LIMIT_SESSION_OUTPUT_BYTES)
    session->streams_starved = true;
  if (session->options.wake)
    session->options.wake(session->options.context);
}

void session_refuse(struct sonde_session *session, const struct frame *request, int error,
                    const char *format, ...) {
  struct error refusal;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(refusal.message, sizeof refusal.message, format, arguments);
  va_end(arguments);
  log_debug("%s: call %u refused: %s", session->peer, request->id, refusal.message);
  session->options.registry->counters.requests_failed++;
  struct frame reply = {.kind = FRAME_REPLY,
                        .service = request->service,
                        .method = request->method,
                        .id = request->id};
  frame_append_failure(&session->output, reply, error, refusal.message);
  session_wrote(session);
}
