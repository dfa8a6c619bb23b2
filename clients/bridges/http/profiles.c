// The answers that are profiles: a new capture, or a window of a recorder's history.
#include "base/log.h"
#include "base/text.h"
#include "bridges/http/job.h"
#include "bridges/http/question.h"
#include "capture/quality.h"
#include "recorder/history.h"
#include "run/arguments.h"
#include <microhttpd.h>

static void write_profile(const struct question *question, const struct profile *profile,
                          struct reply *reply) {
  struct error error;
  reply->head = (struct reply_head){MHD_HTTP_OK, question->format->content};
  if (!profile || profile_failed(profile))
    reply->body.failed = true;
  else if (question->format->write(profile, NULL, &reply->body, &error) < 0)
    reply_say(reply, MHD_HTTP_INTERNAL_SERVER_ERROR, "%s", error.message);
  else if (reply->body.size > LIMIT_HTTP_REPLY_BYTES)
    reply_say(reply, MHD_HTTP_BAD_REQUEST,
              "the profile takes over %u MiB; ask for a shorter time, or for format=pprof",
              LIMIT_HTTP_REPLY_BYTES / MIB);
}

// As a header's value: one line of ASCII.
static void set_warning(struct reply *reply, const char *text) {
  char copy[sizeof reply->head.warning];
  TEXT_COPY(copy, text);
  for (char *at = text_trim(copy), *out = reply->head.warning; *at; at++)
    *out++ = (char)(*at == '\n' ? '|' : *at < ' ' || *at > '~' ? '?' : *at);
}

static void explain_refusal(const struct question *question, const struct capture *capture,
                            const struct error *error, struct reply *reply) {
  if (!capture->client) {
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "%s", error->message);
    return;
  }
  AUTO_BUFFER struct buffer target = {0};
  target_describe(&capture->request.target, capture->command, &target);
  reply_say(reply, reply_status_for(capture->call.result), "cannot profile %s: %s%s",
            buffer_text(&target),
            capture->mode != question->mode ? "perf events are denied, and with mode=interrupt: "
                                            : "",
            capture->call.error.message);
}

void answer_profile(const struct question *question, struct reply *reply) {
  static char *const no_command[] = {NULL};
  CLEANUP(capture_free)
  struct capture capture = {question->capture, no_command, question->symbols, question->mode};
  capture.wants_timeline = question->format->content == CONTENT_HTML;
  struct error error;
  if (capture_start(&capture, question->address, question->token_file, &error) < 0) {
    log_error("%s", error.message);
    explain_refusal(question, &capture, &error, reply);
    return;
  }
  while (capture_step(&capture, NULL, INT32_MAX)) {
  }
  // A scraper would take a part for the whole.
  if (capture.call.result < 0 || client_saw_shutdown(capture.client) || capture.is_stopping) {
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "the capture was cut short: %s",
              capture.call.result < 0 ? capture.call.error.message
              : capture.is_stopping   ? "it was interrupted"
                                      : "the agent is shutting down");
    return;
  }
  struct quality quality;
  AUTO_PROFILE struct profile *profile = capture_build_profile(&capture, &quality);
  write_profile(question, profile, reply);
  set_warning(reply, capture.started.notice);
}

void answer_history(const struct question *question, struct reply *reply) {
  AUTO_CLIENT struct client *client = question_connect(question, reply);
  if (!client)
    return;
  struct history_request request = {question->window, question->symbols,
                                    .wants_timeline = question->format->content == CONTENT_HTML};
  CLEANUP(history_free) struct history history = {0};
  struct error error;
  int result = history_fetch(client, &request, &history, &error);
  if (result < 0) {
    reply_say(reply, reply_status_for(result), "%s", error.message);
    return;
  }
  write_profile(question, history.profile, reply);
  set_warning(reply, buffer_text(&history.warnings));
}
