// The answers that are profiles: a new capture, or a window of a recorder's history.
#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "bridges/http/job.h"
#include "bridges/http/question.h"
#include "capture/quality.h"
#include "formats/output.h"
#include "recorder/history.h"
#include "run/arguments.h"
#include <errno.h>
#include <microhttpd.h>

static void write_profile(const struct question *question, const struct profile *profile,
                          struct reply *reply) {
  struct error error;
  reply->head = (struct reply_head){MHD_HTTP_OK, question->format->content};
  if (!profile || profile_failed(profile))
    reply->body.failed = true;
  else if (profile_encode(profile, NULL, question->format->write, &reply->body, &error) < 0)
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

static enum profile_times times_for(const struct question *question) {
  return question->format->content == CONTENT_HTML ? PROFILE_TIMES_COARSE : PROFILE_TIMES_NONE;
}

static void explain_refusal(const struct capture *capture, const struct error *error,
                            struct reply *reply) {
  if (!capture->run.client) {
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "%s", error->message);
    return;
  }
  if (client_saw_shutdown(capture->run.client)) {
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE,
              "the capture was cut short: the agent is shutting down");
    return;
  }
  AUTO_BUFFER struct buffer target = {0};
  target_describe(&capture->request.target, capture->command, &target);
  reply_say(reply, reply_status_for(capture->call.result), "cannot profile %s: %s",
            buffer_text(&target), error->message);
}

// Also gives the title of a single process, by its name.
static bool choose_target(const struct question *question, struct scope *scope,
                          sonde_Target *target, struct buffer *title, struct reply *reply) {
  struct error error;
  int result = 0;
  *scope = (struct scope){&question->bound};
  if (!question->bound.target.all_processes || target->pids_count == 1) {
    AUTO_CLIENT struct client *client = question_connect(question, reply);
    if (!client)
      return false;
    result = scope_load(scope, &question->bound, client, &error);
  }
  if (result < 0 || (result = scope_narrow(scope, target, &error)) < 0) {
    reply_say(reply, reply_status_for(result), "%s", error.message);
    return false;
  }
  const sonde_Process *process =
      target->pids_count == 1 ? scope_find(scope, target->pids[0]) : NULL;
  if (process)
    buffer_printf(title, "%s, pid %u", process->comm, process->pid);
  return true;
}

// The sentence goes into the profile as well as the header, as a saved graph has no headers.
static void annotate(struct profile *profile, const char *title, const char *sentence) {
  if (!profile || profile_failed(profile))
    return;
  struct profile_info info = *profile_info(profile);
  AUTO_BUFFER struct buffer quality = {0};
  buffer_printf(&quality, "%s%s%s", sentence, sentence[0] ? "; " : "", info.quality);
  info.quality = buffer_text(&quality);
  info.title = title[0] ? title : info.title;
  profile_set_info(profile, &info);
}

void answer_profile(const struct question *question, struct reply *reply) {
  static char *const no_command[] = {NULL};
  CLEANUP(capture_free)
  struct capture capture = {question->capture, no_command, question->symbols, question->mode};
  capture.times = times_for(question);
  AUTO_SCOPE struct scope scope = {0};
  AUTO_BUFFER struct buffer title = {0};
  if (!choose_target(question, &scope, &capture.request.target, &title, reply))
    return;
  struct error error;
  if (capture_start(&capture, question->address, question->token_file, &error) < 0) {
    log_error("%s", error.message);
    explain_refusal(&capture, &error, reply);
    return;
  }
  while (capture_step(&capture, NULL, INT32_MAX)) {
  }
  // A scraper would take a part for the whole.
  if (capture.call.result < 0 || client_saw_shutdown(capture.run.client) ||
      capture.run.is_stopping) {
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "the capture was cut short: %s",
              capture.call.result < 0   ? capture.call.error.message
              : capture.run.is_stopping ? "it was interrupted"
                                        : "the agent is shutting down");
    return;
  }
  struct quality quality;
  AUTO_PROFILE struct profile *profile = capture_build_profile(&capture, &quality);
  // The kernel itself keeps a capture of a cgroup inside it.
  if (capture.request.target.pids_count)
    scope_trim(&scope, &profile);
  const sonde_ProfileTotals *totals = capture_totals(&capture);
  AUTO_BUFFER struct buffer warnings = {0};
  if (strcmp(totals->end_reason, "exit") == 0)
    buffer_printf(&warnings, "the process exited after %.1f s of the %g s asked for",
                  (double)totals->duration_ns / NS_PER_S,
                  (double)question->capture.duration_ns / NS_PER_S);
  annotate(profile, buffer_text(&title), buffer_text(&warnings));
  write_profile(question, profile, reply);
  buffer_printf(&warnings, "\n%s", capture.started.notice);
  set_warning(reply, buffer_text(&warnings));
}

// Picks among the recorders that are inside, as the agent does among all, and leaves out what
// such a one has from an earlier target.
static int choose_window(const struct question *question, struct client *client,
                         sonde_RecorderDump *window, struct error *error) {
  CLEANUP(recorders_free) struct recorders recorders = {0};
  int result = scope_list_recorders(&question->bound, client, &recorders, error);
  const sonde_Recorder *chosen = result < 0 ? NULL : recorders_choose(&recorders, window->id);
  if (!chosen)
    return result < 0 ? result
                      : ERROR(error, -ENOENT,
                              "this server has no such recorder; /v1/overview lists those that "
                              "sample only its target");
  TEXT_COPY(window->id, chosen->settings.id);
  uint64_t since_ns = chosen->target_since_unix_ns;
  uint64_t to_ns = window->to_unix_ns ? window->to_unix_ns : clock_read_ns(CLOCK_REALTIME);
  uint64_t from_ns = window->last_ns ? to_ns - MIN(to_ns, window->last_ns) : window->from_unix_ns;
  if (from_ns >= since_ns)
    return 0;
  if (to_ns <= since_ns)
    return ERROR(error, -ENOENT, "the recorder has no history of this server's target until then");
  window->last_ns = 0;
  window->from_unix_ns = since_ns;
  return 0;
}

// A single process goes by the name that it had then, or else by the one that it has.
static void entitle_history(const struct profile *profile, const sonde_RecorderStart *settings,
                            const struct scope *scope, struct buffer *title) {
  if (!profile || profile_failed(profile))
    return;
  buffer_printf(title, "recorder %s: ", settings->id);
  const sonde_Process *process =
      settings->target.pids_count == 1 ? scope_find(scope, settings->target.pids[0]) : NULL;
  const char *comm = NULL;
  for (uint32_t i = 0; settings->target.pids_count == 1 && i < profile_sizes(profile).threads;
       i++) {
    const struct profile_thread *thread = profile_thread(profile, i);
    if (thread->pid == settings->target.pids[0] && (!comm || thread->tid == thread->pid))
      comm = thread->comm;
  }
  if (!comm && process)
    comm = process->comm;
  buffer_printf(title, "%s%s%s", comm ? comm : "", comm ? ", " : "", profile_info(profile)->title);
}

void answer_history(const struct question *question, struct reply *reply) {
  AUTO_CLIENT struct client *client = question_connect(question, reply);
  if (!client)
    return;
  struct history_request request = {question->window, question->symbols, times_for(question)};
  CLEANUP(history_free) struct history history = {0};
  struct error error;
  // Whoever opens a kept graph may be anywhere, and the page gives its times in their zone.
  if (question->is_kept) {
    setenv("TZ", "UTC0", true);
    tzset();
  }
  int result = scope_bound_is_all(&question->bound)
                   ? 0
                   : choose_window(question, client, &request.window, &error);
  if (result < 0 || (result = history_fetch(client, &request, &history, &error)) < 0) {
    reply_say(reply, reply_status_for(result), "%s", error.message);
    return;
  }
  // The agent's clock may be behind ours, or the recorder have been started anew just now.
  if (!scope_bound_is_all(&question->bound) &&
      history.window.from_unix_ns < history.window.recorder.target_since_unix_ns) {
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE,
              "the recorder had another target for a part of that window; try again");
    return;
  }
  AUTO_SCOPE struct scope scope = {0};
  const sonde_RecorderStart *settings = &history.window.recorder.settings;
  if (settings->target.pids_count &&
      (result = scope_load(&scope, &question->bound, client, &error)) < 0) {
    reply_say(reply, reply_status_for(result), "%s", error.message);
    return;
  }
  scope_trim(&scope, &history.profile);
  AUTO_BUFFER struct buffer title = {0};
  entitle_history(history.profile, settings, &scope, &title);
  annotate(history.profile, buffer_text(&title), "");
  write_profile(question, history.profile, reply);
  set_warning(reply, buffer_text(&history.warnings));
}
