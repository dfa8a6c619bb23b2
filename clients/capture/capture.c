#include "capture/capture.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/sibling.h"
#include "base/text.h"
#include "proto/probe.pb.h"
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>

enum {
  REFRESH_INTERVAL_MS = 1000,
};

static const char *const mode_names[] = {"cpu", "wall", "interrupt", "memory"};

int capture_mode_parse(const char *text, enum capture_mode *mode, struct error *error) {
  for (*mode = CAPTURE_MODE_CPU; *mode <= CAPTURE_MODE_INTERRUPT; ++*mode)
    if (strcasecmp(text, mode_names[*mode]) == 0)
      return 0;
  if (strcasecmp(text, mode_names[CAPTURE_MODE_MEMORY]) == 0)
    return ERROR(error, -EINVAL, "only `sonde record` has the mode memory");
  return ERROR(error, -EINVAL, "'%s' is not a mode; use cpu, wall or interrupt", text);
}

const char *capture_mode_name(enum capture_mode mode) {
  return mode_names[mode];
}

static int stream_received(void *context, const uint8_t *data, size_t size) {
  struct capture *capture = context;
  capture->stream_bytes += size;
  if (capture->mode == CAPTURE_MODE_MEMORY)
    return heap_observations_feed(&capture->heap, &capture->recording, data, size);
  return recording_feed(&capture->recording, data, size);
}

// Nothing stops a thread unless the user asks for that. The agent cannot always tell a denial of
// perf events from a target that is not the user's, so the ways that it has not named are added.
void capture_name_ways_forward(int result, bool can_interrupt, struct error *error) {
  const char *message = error->message;
  if (result != -EACCES ||
      !(strstr(message, "permission to sample") || strstr(message, "perf events")))
    return;
  if (!strstr(message, "perf_event_paranoid"))
    error_format(error,
                 "%s. Where perf events are denied, use sudo, or allow them with `sudo sysctl "
                 "kernel.perf_event_paranoid=2`",
                 message);
  if (can_interrupt)
    error_format(error, "%s; or ask for --mode interrupt, which stops threads briefly", message);
}

static int start_sampling(struct capture *capture, sonde_ProfileRequest *request,
                          struct error *error) {
  request->has_target = true;
  request->wall_clock |= capture->mode == CAPTURE_MODE_WALL;
  request->runtime_frames = request->runtime_frames ?: sonde_RuntimeFrames_RUNTIME_FRAMES_PROGRAM;
  capture->symbolizer =
      (struct symbolizer){capture->run.client, &capture->recording.decoder, &capture->symbols};
  sample_table_keep_times(&capture->recording.samples.table,
                          profile_times_for(capture->times, request->wall_clock));
  // Both services start a capture with the same method and messages.
  capture->call = (struct client_call){
      .service = capture->mode == CAPTURE_MODE_INTERRUPT ? "interrupter" : "sampler",
      .method = sonde_ProfileMethod_PROFILE_METHOD_START,
      .request_type = sonde_ProfileRequest_fields,
      .request = request,
      .reply_type = sonde_ProfileStarted_fields,
      .reply = &capture->started,
      .end_type = sonde_ProfileTotals_fields,
      .end = &capture->final_totals,
      .received = stream_received,
      .context = capture};
  if (capture->redirect)
    capture->redirect(capture, request);
  sonde_HeapRequest heap = {true, *request, capture->slowdown_ppm};
  if (capture->mode == CAPTURE_MODE_MEMORY) {
    TEXT_COPY(heap.program, request->target.at_exec ? capture->command[0] : "");
    capture->call.service = "probe";
    capture->call.method = sonde_ProbeMethod_PROBE_METHOD_HEAP;
    capture->call.request_type = sonde_HeapRequest_fields;
    capture->call.request = &heap;
  }
  capture->run.duration_ns = request->duration_ns;
  int result = run_start(&capture->run, &capture->call, error);
  if (capture->mode < CAPTURE_MODE_INTERRUPT)
    capture_name_ways_forward(result, !request->event[0], error);
  // An agent that names no source has only perf, and has passed over the request's.
  if (result == 0 && request->source[0] && !capture->started.source[0] &&
      strcmp(request->source, "perf") != 0) {
    client_abandon(capture->run.client, &capture->call);
    result = ERROR(error, -ENOENT,
                   "this agent has no source '%s', only perf; upgrade it, or leave out --source",
                   request->source);
  }
  text_make_printable(capture->started.event);
  text_make_printable(capture->started.host);
  capture->refreshed_ns = capture->end_ns = capture->run.start_ns;
  return result;
}

static void name_interpreter(const char *command, char *out, size_t out_size) {
  char found[PATH_MAX];
  const char *slash = strrchr(command, '/');
  const char *path = slash ? command : program_find(command, found) ? found : "";
  struct stat status;
  if (stat(path, &status) == 0 && S_ISREG(status.st_mode) &&
      file_read_text(out, out_size, "%s", path) > 0 && text_starts_with(out, "#!"))
    out[strcspn(out, "\n")] = 0;
  else
    text_copy(out, out_size, slash ? slash + 1 : command);
  text_make_printable(out);
}

int capture_begin(struct capture *capture, struct error *error) {
  sonde_ProfileRequest request = capture->request;
  request.target.at_exec = run_target_command(&capture->run, &request.target);
  if (request.target.at_exec)
    name_interpreter(capture->command[0], request.interpreter, sizeof request.interpreter);
  return start_sampling(capture, &request, error);
}

int capture_start(struct capture *capture, const char *address, const char *token_file,
                  struct error *error) {
  int result = run_connect(&capture->run, address, token_file, capture->command, error);
  if (result < 0)
    return result;
  run_catch_signals(&capture->run);
  return capture_begin(capture, error);
}

bool capture_restart(struct capture *capture) {
  struct run *run = &capture->run;
  uint64_t elapsed_ns = clock_now_ns() - run->start_ns;
  if (run->is_stopping || capture->call.is_done ||
      (run->duration_ns && elapsed_ns >= run->duration_ns))
    return false;
  sonde_ProfileRequest request = capture->request;
  request.duration_ns = run->duration_ns ? run->duration_ns - elapsed_ns : 0;
  run_target_command(run, &request.target);
  client_abandon(run->client, &capture->call);
  symbolizer_free(&capture->symbolizer);
  recording_free(&capture->recording);
  capture->shown_notices = 0;
  // A failure ends the call, which the caller sees at its next step.
  start_sampling(capture, &request, &(struct error){0});
  return true;
}

void capture_free(struct capture *capture) {
  symbolizer_free(&capture->symbolizer);
  run_free(&capture->run);
  heap_observations_free(&capture->heap);
  recording_free(&capture->recording);
}

bool capture_step(struct capture *capture, struct pollfd *other, int timeout_ms) {
  run_step(&capture->run, other, timeout_ms);
  capture->end_ns = clock_now_ns();
  symbolizer_open_sources(&capture->symbolizer);
  if (!capture->call.is_done &&
      capture->end_ns - capture->refreshed_ns >= REFRESH_INTERVAL_MS * NS_PER_MS) {
    symbolizer_refresh_sources(&capture->symbolizer);
    capture->refreshed_ns = clock_now_ns();
  }
  capture->symbolizer.has_ended = capture->call.is_done;
  return !capture->call.is_done;
}

void capture_show_notices(struct capture *capture) {
  const struct interner *notices = &capture->recording.decoder.notices;
  while (capture->shown_notices < notices->count)
    log_info("%s", (const char *)interner_key(notices, capture->shown_notices++));
}

const sonde_ProfileTotals *capture_totals(const struct capture *capture) {
  return capture->call.is_done && capture->call.result == 0 ? &capture->final_totals
                                                            : &capture->recording.decoder.totals;
}
