#include "backends/recorder/recorder.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/text.h"
#include "budget/cpu_budget.h"
#include "proto/request_limits.h"
#include <errno.h>

enum {
  // A service that restarts is back within moments. One that is not may be away for good.
  FIRST_RETRY_MS = 250,
  LAST_RETRY_DOUBLINGS = 5,
  LONGEST_WAIT_S = 60,
  RINGS_SHARE = 2,
  SETTLE_POLL_MS = 2,
};

static const struct sonde_host *host;
static const struct profile_source *source;
static struct list recorders = LIST_INITIALIZER(recorders);

void recorders_init(const struct sonde_host *given_host,
                    const struct profile_source *given_source) {
  host = given_host;
  source = given_source;
}

struct recorder *recorders_next(const struct recorder *recorder) {
  struct list *link = recorder ? recorder->link.next : recorders.next;
  return link == &recorders ? NULL : CONTAINER_OF(link, struct recorder, link);
}

static const char *recorder_id(const struct recorder *recorder) {
  return recorder->stored.settings.id;
}

struct recorder *recorders_find(const char *id, struct error *error) {
  struct recorder *first = recorders_next(NULL);
  if (!id[0] && first && !recorders_next(first))
    return first;
  AUTO_BUFFER struct buffer ids = {0};
  for (struct recorder *recorder = first; recorder; recorder = recorders_next(recorder)) {
    if (strcmp(recorder_id(recorder), id[0] ? id : "default") == 0)
      return recorder;
    buffer_printf(&ids, "%s%s", ids.size ? ", " : "", recorder_id(recorder));
  }
  if (!first)
    error_format(error, "this agent has no recorder; start one with `sonde recorder start TARGET`");
  else if (id[0])
    error_format(error, "there is no recorder '%s'; this agent has: %s", id, buffer_text(&ids));
  else
    error_format(error, "this agent has several recorders; choose one with --id: %s",
                 buffer_text(&ids));
  return NULL;
}

void recorder_free(struct recorder *recorder) {
  list_remove(&recorder->link);
  segment_writer_free(&recorder->writer);
  target_free(recorder->probe);
  host->job_free(recorder->job);
  free(recorder->earlier);
  free(recorder);
}

void recorder_describe(const struct recorder *recorder, sonde_Recorder *description) {
  *description =
      (sonde_Recorder){true, recorder->stored.settings, sonde_RecorderState_RECORDER_WAITING};
  if (recorder->state == RECORDER_RECORDING || recorder->state == RECORDER_STOPPING) {
    description->state = sonde_RecorderState_RECORDER_RECORDING;
    description->current_hz = recorder->capture ? source->current_hz(recorder->capture) : 0;
  } else {
    TEXT_COPY(description->state_reason, recorder->reason.message);
  }
  if (recorder->state == RECORDER_STOPPED)
    description->state = sonde_RecorderState_RECORDER_STOPPED;
  if (recorder->writer.stream)
    description->has_wakers = recorder->writer.started.has_wakers;
  description->target_since_unix_ns = recorder->stored.target_since_unix_ns;
  segment_writer_describe(&recorder->writer, description);
}

static void recorder_reply(struct recorder *recorder) {
  free(recorder->earlier);
  recorder->earlier = NULL;
  if (!recorder->call)
    return;
  sonde_Recorder description;
  recorder_describe(recorder, &description);
  host->reply(recorder->call, &description);
  recorder->call = NULL;
}

static void history_discarded(void *context UNUSED, struct store_answer *answer) {
  if (answer->reply.result < 0 && answer->reply.result != -ENOENT)
    log_error("a discarded recorder could not be deleted from the state folder: %s",
              answer->reply.error.message);
}

static void recorder_halt(struct recorder *recorder) {
  recorder->state = RECORDER_STOPPED;
  host->job_stop(recorder->job);
  target_free(recorder->probe);
  recorder->probe = NULL;
  recorder_reply(recorder);
  if (!recorder->is_discarded)
    return;
  struct store_request request = {STORE_DISCARD};
  TEXT_COPY(request.id, recorder_id(recorder));
  if (store_is_open() && store_ask(&request, NULL, 0, -1, history_discarded, NULL) < 0)
    log_error("the history of recorder %s could not be deleted from the state folder", request.id);
  recorder_free(recorder);
}

// Searching and attaching cost the same at any rate, so a target that keeps restarting is followed
// only as often as the budgets allow.
static uint64_t time_to_pay_ns(const struct recorder *recorder, uint64_t now_ns) {
  uint64_t ppm = cpu_budget_tightest_ppm(recorder->stored.settings.cpu_budget_ppm);
  uint64_t paid_ns = recorder->attempt_ns + (recorder->writer.cpu_ns - recorder->attempt_cpu_ns) /
                                                MAX(ppm, 1U) * PPM_PER_WHOLE;
  return MIN(paid_ns - MIN(paid_ns, now_ns), LONGEST_WAIT_S * NS_PER_S);
}

// A process id never comes back.
static void recorder_wait_or_halt(struct recorder *recorder) {
  const sonde_Target *target = &recorder->stored.settings.target;
  if (target->pids_count || target->tids_count) {
    recorder->stored.is_stopped = true;
    archive_settings_changed(&recorder->writer.archive);
    recorder_halt(recorder);
    return;
  }
  recorder->state = RECORDER_WAITING;
  uint64_t wait_ms = (uint64_t)FIRST_RETRY_MS
                     << MIN(recorder->failed_attempts, LAST_RETRY_DOUBLINGS);
  recorder->failed_attempts++;
  uint64_t now_ns = clock_now_ns();
  host->job_at(recorder->job, now_ns + MAX(wait_ms * NS_PER_MS, time_to_pay_ns(recorder, now_ns)));
}

// Settings that could not be read have no target. Their file may be of use to a later version.
static void recorder_save_settings(struct recorder *recorder) {
  if (recorder->stored.settings.has_target)
    archive_settings_changed(&recorder->writer.archive);
}

static void recorder_fail(struct recorder *recorder, int error, const char *sentence) {
  if (recorder->state == RECORDER_STOPPING) {
    recorder_halt(recorder);
  } else if (!recorder->call) {
    if (strcmp(sentence, recorder->reason.message) != 0)
      log_info("recorder %s is not recording: %s", recorder_id(recorder), sentence);
    error_format(&recorder->reason, "%s", sentence);
    recorder_wait_or_halt(recorder);
  } else {
    host->fail(recorder->call, error, "%s", sentence);
    recorder->call = NULL;
    if (!recorder->earlier) {
      recorder_free(recorder);
      return;
    }
    recorder->stored = *recorder->earlier;
    recorder_save_settings(recorder);
    recorder_halt(recorder);
  }
}

bool recorder_has_kept_names(const struct recorder *recorder, uint64_t time_ns) {
  return clock_now_ns() - time_ns >= LIMIT_STORE_WAIT_MS * NS_PER_MS ||
         store_wait_ms() >= LIMIT_STORE_WAIT_MS ||
         !module_cache_has_due(&recorder->writer.cache, time_ns);
}

// Whoever learns of a new state may at once overwrite the target's files, or kill the agent. So it
// is told only when the names and the history are safe from that.
static void recorder_settle(struct recorder *recorder) {
  uint64_t now_ns = clock_now_ns();
  bool is_stored = archive_is_idle(&recorder->writer.archive) ||
                   store_wait_ms() >= LIMIT_STORE_WAIT_MS ||
                   now_ns - recorder->settling_ns >= LIMIT_STORE_WAIT_MS * NS_PER_MS;
  if (!is_stored || !(recorder->capture || recorder->is_discarded ||
                      recorder_has_kept_names(recorder, recorder->settling_ns))) {
    host->job_at(recorder->job, now_ns + SETTLE_POLL_MS * NS_PER_MS);
    return;
  }
  recorder->settling_ns = 0;
  if (recorder->capture)
    recorder_reply(recorder);
  else
    recorder_fail(recorder, -ESRCH, "its target has ended");
}

static void recorder_begin_settling(struct recorder *recorder) {
  recorder->settling_ns = clock_now_ns();
  recorder_settle(recorder);
}

static struct recorder *recorder_of(struct profile_sink *sink) {
  return CONTAINER_OF(sink, struct recorder, sink);
}

static void sink_opened(struct profile_sink *sink, struct profile_stream *stream,
                        const sonde_ProfileStarted *started, uint64_t kernel_buffer_bytes) {
  struct recorder *recorder = recorder_of(sink);
  segment_writer_open(&recorder->writer, stream, started, kernel_buffer_bytes);
  recorder->state = RECORDER_RECORDING;
  recorder->failed_attempts = 0;
  recorder->reason.message[0] = 0;
  log_info("recorder %s is recording at %u Hz%s%s", recorder_id(recorder), started->hz,
           started->notice[0] ? "; " : "", started->notice);
  if (recorder->call)
    archive_settings_changed(&recorder->writer.archive);
  recorder_begin_settling(recorder);
}

static int sink_announce(struct profile_sink *sink, struct module *module,
                         sonde_Module *description) {
  return segment_writer_announce(&recorder_of(sink)->writer, module, description);
}

static bool sink_take(struct profile_sink *sink, struct buffer *backlog) {
  struct recorder *recorder = recorder_of(sink);
  struct segment_writer *writer = &recorder->writer;
  segment_writer_take(writer, backlog);
  source->charge(recorder->capture, writer->archive.helper_cpu_ns + writer->cache.cpu_ns);
  writer->archive.helper_cpu_ns = writer->cache.cpu_ns = 0;
  return true;
}

static void sink_ended(struct profile_sink *sink, const sonde_ProfileTotals *totals UNUSED) {
  struct recorder *recorder = recorder_of(sink);
  recorder->capture = NULL;
  if (recorder->state == RECORDER_RECORDING)
    recorder_reply(recorder);
  segment_writer_close(&recorder->writer);
  recorder_begin_settling(recorder);
}

static void sink_failed(struct profile_sink *sink, int error, const char *sentence) {
  struct recorder *recorder = recorder_of(sink);
  recorder->capture = NULL;
  segment_writer_close(&recorder->writer);
  recorder_fail(recorder, error, sentence);
}

static int recorder_attach(struct recorder *recorder, struct error *error) {
  const sonde_RecorderStart *settings = &recorder->stored.settings;
  // The clock, because a fleet's profiles are added up as time.
  sonde_ProfileRequest request = {true,
                                  settings->target,
                                  "cpu-clock",
                                  settings->hz,
                                  .wall_clock = settings->wall_clock,
                                  .longer_than_ns = settings->longer_than_ns,
                                  .cpu_budget_ppm = settings->cpu_budget_ppm,
                                  .runtime_frames = sonde_RuntimeFrames_RUNTIME_FRAMES_PROGRAM};
  if (request.wall_clock)
    request.event[0] = 0;
  recorder->state = RECORDER_ATTACHING;
  uint64_t ring_bytes = MIN(settings->memory_budget_bytes / RINGS_SHARE,
                            segment_writer_usable_bytes(settings->memory_budget_bytes) / 4 * 3);
  return source->start(host, &request, ring_bytes, &recorder->sink, &recorder->capture, error);
}

static void recorder_run(void *context) {
  struct recorder *recorder = context;
  struct error error;
  if (recorder->settling_ns) {
    recorder_settle(recorder);
    return;
  }
  if (recorder->state != RECORDER_SEARCHING) {
    recorder->attempt_ns = clock_now_ns();
    recorder->attempt_cpu_ns = recorder->writer.cpu_ns;
  }
  recorder->state = RECORDER_SEARCHING;
  uint64_t cpu_ns = clock_cpu_ns();
  int result =
      recorder->probe ? 0 : target_new(&recorder->stored.settings.target, &recorder->probe, &error);
  if (result == 0)
    result = target_search(recorder->probe, &error);
  recorder->writer.cpu_ns += clock_cpu_ns() - cpu_ns;
  if (result == -EAGAIN) {
    host->job_at(recorder->job, 0);
    return;
  }
  target_free(recorder->probe);
  recorder->probe = NULL;
  if (result < 0 || (result = recorder_attach(recorder, &error)) < 0)
    recorder_fail(recorder, result, error.message);
}

int recorder_new(const sonde_StoredRecorder *stored, struct store_summary summary,
                 struct recorder **made, struct error *error) {
  size_t count = 0;
  LIST_FOR_EACH (link, &recorders)
    count++;
  if (count == LIMIT_RECORDERS)
    return ERROR(error, -EBUSY,
                 "the agent already has %u recorders, its limit; remove one with `sonde recorder "
                 "stop --discard`",
                 LIMIT_RECORDERS);
  struct recorder *recorder = calloc(1, sizeof *recorder);
  if (!recorder)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  recorder->stored = *stored;
  recorder->sink =
      (struct profile_sink){sink_opened, sink_announce, sink_take, sink_ended, sink_failed};
  recorder->job = host->job_new(recorder_run, recorder);
  if (segment_writer_init(&recorder->writer, host, &recorder->stored, summary) < 0 ||
      !recorder->job) {
    recorder_free(recorder);
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  }
  list_append(&recorders, &recorder->link);
  *made = recorder;
  return 0;
}

void recorder_start(struct recorder *recorder, const sonde_StoredRecorder *stored,
                    struct sonde_call *call) {
  if (call && recorder->stored.is_stopped) {
    recorder->earlier = malloc(sizeof *recorder->earlier);
    if (!recorder->earlier) {
      host->fail(call, -ENOMEM, "the agent ran out of memory");
      return;
    }
    *recorder->earlier = recorder->stored;
  }
  if (stored != &recorder->stored)
    recorder->stored = *stored;
  recorder->call = call;
  recorder->state = RECORDER_WAITING;
  recorder->failed_attempts = 0;
  if (!call)
    archive_settings_changed(&recorder->writer.archive);
  host->job_at(recorder->job, 0);
}

void recorder_stop(struct recorder *recorder, bool discard, struct sonde_call *call) {
  if (call) {
    recorder->call = call;
    recorder->is_discarded = discard;
    if (recorder->state != RECORDER_STOPPED)
      error_format(&recorder->reason, "it was told to stop");
    recorder->stored.is_stopped = true;
    archive_settings_changed(&recorder->writer.archive);
  }
  recorder->state = RECORDER_STOPPING;
  if (recorder->capture)
    source->stop(recorder->capture);
  else
    recorder_begin_settling(recorder);
}

bool recorder_catch_up(struct recorder *recorder, uint64_t unix_ns) {
  if (segment_writer_complete_unix_ns(&recorder->writer) >= unix_ns)
    return true;
  recorder->writer.is_awaited = true;
  if (recorder->state == RECORDER_RECORDING && recorder->capture)
    source->hurry(recorder->capture);
  return false;
}

void recorder_store_again(struct recorder *recorder) {
  // A Start saves the settings once it has its outcome.
  if (!recorder->call || recorder->state == RECORDER_STOPPING)
    recorder_save_settings(recorder);
  archive_rewind(&recorder->writer.archive);
  module_cache_store_again(&recorder->writer.cache);
}

bool recorder_is_idle(const struct recorder *recorder) {
  return !recorder->capture && !recorder->settling_ns &&
         module_cache_is_idle(&recorder->writer.cache) &&
         archive_is_idle(&recorder->writer.archive);
}
