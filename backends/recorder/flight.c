#include "backends/recorder/flight.h"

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
};

static const struct sonde_host *host;
static const struct profile_source *source;
static struct list flights = LIST_INITIALIZER(flights);

void flights_init(const struct sonde_host *given_host, const struct profile_source *given_source) {
  host = given_host;
  source = given_source;
}

struct flight *flights_next(const struct flight *flight) {
  struct list *link = flight ? flight->link.next : flights.next;
  return link == &flights ? NULL : CONTAINER_OF(link, struct flight, link);
}

static const char *flight_id(const struct flight *flight) {
  return flight->stored.settings.id;
}

struct flight *flights_find(const char *id, struct error *error) {
  struct flight *first = flights_next(NULL);
  if (!id[0] && first && !flights_next(first))
    return first;
  AUTO_BUFFER struct buffer ids = {0};
  for (struct flight *flight = first; flight; flight = flights_next(flight)) {
    if (strcmp(flight_id(flight), id[0] ? id : "default") == 0)
      return flight;
    buffer_printf(&ids, "%s%s", ids.size ? ", " : "", flight_id(flight));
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

void flight_free(struct flight *flight) {
  list_remove(&flight->link);
  tape_free(&flight->tape);
  target_free(flight->probe);
  host->job_free(flight->job);
  free(flight->earlier);
  free(flight);
}

void flight_describe(const struct flight *flight, sonde_Recorder *description) {
  *description =
      (sonde_Recorder){true, flight->stored.settings, sonde_RecorderState_RECORDER_WAITING};
  if (flight->state == FLIGHT_RECORDING) {
    description->state = sonde_RecorderState_RECORDER_RECORDING;
    description->current_hz = source->current_hz(flight->capture);
  } else {
    TEXT_COPY(description->state_reason, flight->reason.message);
  }
  if (flight->state == FLIGHT_STOPPED || flight->state == FLIGHT_STOPPING)
    description->state = sonde_RecorderState_RECORDER_STOPPED;
  tape_describe(&flight->tape, description);
}

static void flight_reply(struct flight *flight) {
  free(flight->earlier);
  flight->earlier = NULL;
  if (!flight->call)
    return;
  sonde_Recorder description;
  flight_describe(flight, &description);
  host->reply(flight->call, &description);
  flight->call = NULL;
}

static void history_discarded(void *context UNUSED, struct store_answer *answer) {
  if (answer->reply.result < 0 && answer->reply.result != -ENOENT)
    log_error("a discarded recorder could not be deleted from the state folder: %s",
              answer->reply.error.message);
}

static void flight_halt(struct flight *flight) {
  flight->state = FLIGHT_STOPPED;
  host->job_stop(flight->job);
  target_free(flight->probe);
  flight->probe = NULL;
  flight_reply(flight);
  if (!flight->is_discarded)
    return;
  struct store_request request = {STORE_DISCARD};
  TEXT_COPY(request.id, flight_id(flight));
  if (store_is_open() && store_ask(&request, NULL, 0, -1, history_discarded, NULL) < 0)
    log_error("the history of recorder %s could not be deleted from the state folder", request.id);
  flight_free(flight);
}

// Searching and attaching cost the same at any rate, so a target that keeps restarting is followed
// only as often as the budgets allow.
static uint64_t time_to_pay_ns(const struct flight *flight, uint64_t now_ns) {
  uint64_t ppm = cpu_budget_tightest_ppm(flight->stored.settings.cpu_budget_ppm);
  uint64_t paid_ns = flight->attempt_ns +
                     (flight->tape.cpu_ns - flight->attempt_cpu_ns) / MAX(ppm, 1U) * PPM_PER_WHOLE;
  return MIN(paid_ns - MIN(paid_ns, now_ns), LONGEST_WAIT_S * NS_PER_S);
}

// A process id never comes back.
static void flight_wait_or_halt(struct flight *flight) {
  const sonde_Target *target = &flight->stored.settings.target;
  if (target->pids_count || target->tids_count) {
    flight->stored.is_stopped = true;
    archive_settings_changed(&flight->tape.archive);
    flight_halt(flight);
    return;
  }
  flight->state = FLIGHT_WAITING;
  uint64_t wait_ms = (uint64_t)FIRST_RETRY_MS << MIN(flight->failed_attempts, LAST_RETRY_DOUBLINGS);
  flight->failed_attempts++;
  uint64_t now_ns = clock_now_ns();
  host->job_at(flight->job, now_ns + MAX(wait_ms * NS_PER_MS, time_to_pay_ns(flight, now_ns)));
}

static void flight_fail(struct flight *flight, int error, const char *sentence) {
  if (flight->state == FLIGHT_STOPPING) {
    flight_halt(flight);
  } else if (!flight->call) {
    if (strcmp(sentence, flight->reason.message) != 0)
      log_info("recorder %s is not recording: %s", flight_id(flight), sentence);
    error_format(&flight->reason, "%s", sentence);
    flight_wait_or_halt(flight);
  } else {
    host->fail(flight->call, error, "%s", sentence);
    flight->call = NULL;
    if (!flight->earlier) {
      flight_free(flight);
      return;
    }
    flight->stored = *flight->earlier;
    flight_halt(flight);
  }
}

static struct flight *flight_of(struct profile_sink *sink) {
  return CONTAINER_OF(sink, struct flight, sink);
}

static void sink_opened(struct profile_sink *sink, struct profile_stream *stream,
                        const sonde_ProfileStarted *started, uint64_t kernel_buffer_bytes) {
  struct flight *flight = flight_of(sink);
  tape_open(&flight->tape, stream, started, kernel_buffer_bytes);
  flight->state = FLIGHT_RECORDING;
  flight->failed_attempts = 0;
  flight->reason.message[0] = 0;
  log_info("recorder %s is recording at %u Hz%s%s", flight_id(flight), started->hz,
           started->notice[0] ? "; " : "", started->notice);
  if (flight->call)
    archive_settings_changed(&flight->tape.archive);
  flight_reply(flight);
}

static int sink_announce(struct profile_sink *sink, struct module *module,
                         sonde_Module *description) {
  return tape_announce(&flight_of(sink)->tape, module, description);
}

static bool sink_take(struct profile_sink *sink, struct buffer *backlog) {
  struct flight *flight = flight_of(sink);
  struct tape *tape = &flight->tape;
  tape_take(tape, backlog);
  source->charge(flight->capture, tape->archive.helper_cpu_ns + tape->shelf.cpu_ns);
  tape->archive.helper_cpu_ns = tape->shelf.cpu_ns = 0;
  return true;
}

static void sink_ended(struct profile_sink *sink, const sonde_ProfileTotals *totals UNUSED) {
  struct flight *flight = flight_of(sink);
  flight->capture = NULL;
  tape_close(&flight->tape);
  flight_fail(flight, -ESRCH, "its target has ended");
}

static void sink_failed(struct profile_sink *sink, int error, const char *sentence) {
  struct flight *flight = flight_of(sink);
  flight->capture = NULL;
  tape_close(&flight->tape);
  flight_fail(flight, error, sentence);
}

static int flight_attach(struct flight *flight, struct error *error) {
  const sonde_RecorderStart *settings = &flight->stored.settings;
  // The clock, because a fleet's profiles are added up as time.
  sonde_ProfileRequest request = {true, settings->target, "cpu-clock", settings->hz,
                                  .cpu_budget_ppm = settings->cpu_budget_ppm};
  flight->state = FLIGHT_ATTACHING;
  uint64_t ring_bytes = MIN(settings->memory_budget_bytes / RINGS_SHARE,
                            tape_usable_bytes(settings->memory_budget_bytes) / 4 * 3);
  return source->start(host, &request, ring_bytes, &flight->sink, &flight->capture, error);
}

static void flight_run(void *context) {
  struct flight *flight = context;
  struct error error;
  if (flight->state != FLIGHT_SEARCHING) {
    flight->attempt_ns = clock_now_ns();
    flight->attempt_cpu_ns = flight->tape.cpu_ns;
  }
  flight->state = FLIGHT_SEARCHING;
  uint64_t cpu_ns = clock_cpu_ns();
  int result =
      flight->probe ? 0 : target_new(&flight->stored.settings.target, &flight->probe, &error);
  if (result == 0)
    result = target_search(flight->probe, &error);
  flight->tape.cpu_ns += clock_cpu_ns() - cpu_ns;
  if (result == -EAGAIN) {
    host->job_at(flight->job, 0);
    return;
  }
  target_free(flight->probe);
  flight->probe = NULL;
  if (result < 0 || (result = flight_attach(flight, &error)) < 0)
    flight_fail(flight, result, error.message);
}

int flight_new(const sonde_StoredRecorder *stored, struct store_summary summary,
               struct flight **made, struct error *error) {
  size_t count = 0;
  LIST_FOR_EACH (link, &flights)
    count++;
  if (count == LIMIT_RECORDERS)
    return ERROR(error, -EBUSY,
                 "the agent already has %u recorders, its limit; remove one with `sonde recorder "
                 "stop --discard`",
                 LIMIT_RECORDERS);
  struct flight *flight = calloc(1, sizeof *flight);
  if (!flight)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  flight->stored = *stored;
  flight->sink =
      (struct profile_sink){sink_opened, sink_announce, sink_take, sink_ended, sink_failed};
  flight->job = host->job_new(flight_run, flight);
  if (tape_init(&flight->tape, host, &flight->stored, summary) < 0 || !flight->job) {
    flight_free(flight);
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  }
  list_append(&flights, &flight->link);
  *made = flight;
  return 0;
}

void flight_start(struct flight *flight, const sonde_StoredRecorder *stored,
                  struct sonde_call *call) {
  if (call && flight->stored.is_stopped) {
    flight->earlier = malloc(sizeof *flight->earlier);
    if (!flight->earlier) {
      host->fail(call, -ENOMEM, "the agent ran out of memory");
      return;
    }
    *flight->earlier = flight->stored;
  }
  if (stored != &flight->stored)
    flight->stored = *stored;
  flight->call = call;
  flight->state = FLIGHT_WAITING;
  flight->failed_attempts = 0;
  if (!call)
    archive_settings_changed(&flight->tape.archive);
  host->job_at(flight->job, 0);
}

void flight_stop(struct flight *flight, bool discard, struct sonde_call *call) {
  if (call) {
    flight->call = call;
    flight->is_discarded = discard;
    if (flight->state != FLIGHT_STOPPED)
      error_format(&flight->reason, "it was told to stop");
    flight->stored.is_stopped = true;
    archive_settings_changed(&flight->tape.archive);
  }
  flight->state = FLIGHT_STOPPING;
  if (flight->capture)
    source->stop(flight->capture);
  else
    flight_halt(flight);
}

void flight_hurry(struct flight *flight) {
  flight->tape.is_awaited = true;
  if (flight->state == FLIGHT_RECORDING)
    source->hurry(flight->capture);
}

bool flight_is_idle(const struct flight *flight) {
  return !flight->capture && shelf_is_idle(&flight->tape.shelf) &&
         archive_is_idle(&flight->tape.archive);
}
