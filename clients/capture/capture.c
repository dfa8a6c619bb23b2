#include "capture/capture.h"

#include "base/clock.h"
#include "base/text.h"
#include "run/arguments.h"
#include <errno.h>
#include <stdio.h>

enum {
  REFRESH_INTERVAL_MS = 1000,
  FIRST_SLOT_MS = 100,
};

static const char *const mode_names[] = {"cpu", "cpu", "wall", "interrupt"};

int capture_mode_parse(const char *text, enum capture_mode *mode, struct error *error) {
  for (*mode = CAPTURE_MODE_CPU; *mode <= CAPTURE_MODE_INTERRUPT; ++*mode)
    if (strcasecmp(text, mode_names[*mode]) == 0)
      return 0;
  return ERROR(error, -EINVAL, "'%s' is not a mode; use cpu, wall or interrupt", text);
}

const char *capture_mode_name(enum capture_mode mode) {
  return mode_names[mode];
}

static int stream_received(void *context, const uint8_t *data, size_t size) {
  struct capture *capture = context;
  capture->stream_bytes += size;
  return recording_feed(&capture->recording, data, size);
}

static int start_sampling(struct capture *capture, struct error *error) {
  sonde_ProfileRequest request = capture->request;
  request.has_target = true;
  request.wall_clock |= capture->mode == CAPTURE_MODE_WALL;
  // Both services start a capture with the same method and messages.
  const char *service = capture->mode == CAPTURE_MODE_INTERRUPT ? "interrupter" : "sampler";
  if (!target_is_set(&request.target)) {
    request.target.pids[request.target.pids_count++] = launch_pid(capture->launch);
    request.target.at_exec = true;
  }
  // The waits of a wall-clock profile come without their times.
  if (capture->wants_timeline && !request.wall_clock)
    capture->recording.slot_ns = FIRST_SLOT_MS * NS_PER_MS;
  capture->call = (struct client_call){.service = service,
                                       .method = sonde_ProfileMethod_PROFILE_METHOD_START,
                                       .request_type = sonde_ProfileRequest_fields,
                                       .request = &request,
                                       .reply_type = sonde_ProfileStarted_fields,
                                       .reply = &capture->started,
                                       .end_type = sonde_ProfileTotals_fields,
                                       .end = &capture->final_totals,
                                       .received = stream_received,
                                       .context = capture};
  client_start(capture->client, &capture->call);
  capture->call.request = NULL;
  int result = client_wait_for_reply(capture->client, &capture->call);
  *error = capture->call.error;
  text_make_printable(capture->started.event);
  text_make_printable(capture->started.host);
  capture->start_ns = capture->refreshed_ns = clock_now_ns();
  return result;
}

// If that cannot be had either, the sampler's refusal is the one that helps.
static int fall_back_to_interrupts(struct capture *capture, struct error *error) {
  struct error second_error;
  capture->mode = CAPTURE_MODE_INTERRUPT;
  int result = start_sampling(capture, &second_error);
  if (result == 0)
    TEXT_COPY(capture->started.notice,
              "perf events are denied here, so running threads are stopped briefly for each sample "
              "(--mode interrupt); `sonde doctor` says how to allow them");
  else if (result != -EACCES)
    error_format(error, "%s; --mode interrupt failed too: %s", error->message,
                 second_error.message);
  return result;
}

int capture_begin(struct capture *capture, struct error *error) {
  capture->symbolizer =
      (struct symbolizer){capture->client, &capture->recording, &capture->symbols};
  int result = start_sampling(capture, error);
  if (result == -EACCES && capture->mode == CAPTURE_MODE_DEFAULT && !capture->request.event[0] &&
      !capture->request.wall_clock)
    result = fall_back_to_interrupts(capture, error);
  return result;
}

int capture_start(struct capture *capture, const char *address, const char *token_file,
                  struct error *error) {
  int result = client_connect(address, token_file, &capture->client, error);
  if (result == 0 && capture->command[0])
    result = launch_prepare(capture->client, capture->command, &capture->launch, error);
  if (result == 0) {
    capture->interrupts = interrupts_catch();
    client_give_up_on(capture->client, &capture->interrupts->insisted);
    result = capture_begin(capture, error);
  }
  return result == 0 && capture->launch ? launch_release(capture->launch, error) : result;
}

void capture_free(struct capture *capture) {
  launch_free(capture->launch);
  symbolizer_free(&capture->symbolizer);
  client_close(capture->client);
  recording_free(&capture->recording);
}

void capture_stop(struct capture *capture) {
  if (!capture->is_stopping)
    client_cancel(capture->client, &capture->call);
  capture->is_stopping = true;
}

// Totals come every second, so silence means trouble. A network may yet come back, though: the
// wait ends only once the capture should have.
static void check_silence(struct capture *capture) {
  uint64_t duration_ns = capture->request.duration_ns;
  bool is_overdue =
      capture->is_stopping || (duration_ns && clock_now_ns() - capture->start_ns > duration_ns);
  if (is_overdue && client_silence_ms(capture->client) >= LIMIT_AGENT_SILENCE_MS)
    client_give_up(capture->client, "the agent has stopped answering");
}

bool capture_step(struct capture *capture, struct pollfd *other, int timeout_ms) {
  capture->end_ns = clock_now_ns();
  capture->symbolizer.has_ended = capture->call.is_done;
  if (capture->call.is_done)
    return false;
  struct pollfd fds[] = {
      {capture->is_stopping ? -1 : capture->interrupts->fd, POLLIN},
      capture->launch ? launch_pollfd(capture->launch) : (struct pollfd){-1},
      other ? *other : (struct pollfd){-1},
  };
  client_poll(capture->client, fds, ARRAY_SIZE(fds), MIN(timeout_ms, REFRESH_INTERVAL_MS));
  if (other)
    other->revents = fds[2].revents;
  if (capture->launch)
    launch_service(capture->launch, fds[1].revents);
  // The agent sees for itself when a command that it samples exits.
  if (capture->interrupts->signal || (capture->launch && launch_has_exited(capture->launch) &&
                                      target_is_set(&capture->request.target)))
    capture_stop(capture);
  check_silence(capture);
  capture->end_ns = clock_now_ns();

  symbolizer_open_sources(&capture->symbolizer);
  if (clock_now_ns() - capture->refreshed_ns >= REFRESH_INTERVAL_MS * NS_PER_MS) {
    symbolizer_refresh_sources(&capture->symbolizer);
    capture->refreshed_ns = clock_now_ns();
  }
  capture->symbolizer.has_ended = capture->call.is_done;
  return !capture->call.is_done;
}

const sonde_ProfileTotals *capture_totals(const struct capture *capture) {
  return capture->call.is_done && capture->call.result == 0 ? &capture->final_totals
                                                            : &capture->recording.totals;
}

int capture_finish(struct capture *capture) {
  bool has_failed = capture->call.result < 0;
  if (!capture->launch)
    return has_failed ? EXIT_FAILURE : EXIT_SUCCESS;
  // The failure of a profiler is no reason to end the program that it was watching.
  bool was_told_to_end = capture->is_stopping ||
                         strcmp(capture_totals(capture)->end_reason, "duration") == 0 ||
                         target_is_set(&capture->request.target);
  launch_finish(capture->launch, capture->interrupts, was_told_to_end && !has_failed);
  int status = launch_exit_status(capture->launch);
  return has_failed && !status ? EXIT_FAILURE : status;
}
