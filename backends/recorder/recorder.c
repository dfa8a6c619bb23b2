#include "backends/recorder/recorder.h"

#include "backends/recorder/dump.h"
#include "backends/recorder/flight.h"
#include "backends/recorder/lookup.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/text.h"
#include "budget/memory_budget.h"
#include "proto/record.h"
#include "stream/pump.h"
#include <errno.h>

enum {
  DEFAULT_HZ = 19, // a prime, so that it falls in step with nothing
  DEFAULT_KEEP_S = 24 * 3600,
  DEFAULT_CPU_PERCENT = 1,
  DEFAULT_MEMORY_BYTES = 32 * MIB,
  DEFAULT_MEMORY_BYTES_PER_CPU = 2304 * KIB, // of which half can be rings
  DEFAULT_STATE_BYTES = 256 * MIB,
};

static const struct sonde_host *host;
static bool is_lasting, has_given_up;
static struct sonde_job *shutdown_deadline;

static int fill_in(const sonde_RecorderStart *request, sonde_StoredRecorder *stored,
                   struct error *error) {
  *stored = (sonde_StoredRecorder){true, *request, .start_boot_ns = clock_read_ns(CLOCK_BOOTTIME)};
  TEXT_COPY(stored->boot_id, boot_id());
  sonde_RecorderStart *settings = &stored->settings;
  if (!settings->id[0])
    TEXT_COPY(settings->id, "default");
  settings->has_target = true;
  settings->target.at_exec = false;
  settings->hz = settings->hz ? settings->hz : DEFAULT_HZ;
  settings->keep_ns =
      settings->keep_ns ? MIN(settings->keep_ns, INT64_MAX) : DEFAULT_KEEP_S * NS_PER_S;
  if (!settings->cpu_budget_ppm)
    settings->cpu_budget_ppm = DEFAULT_CPU_PERCENT * PPM_PER_PERCENT;
  if (!settings->memory_budget_bytes) {
    uint64_t bytes = MAX((uint64_t)sysconf(_SC_NPROCESSORS_CONF) * DEFAULT_MEMORY_BYTES_PER_CPU,
                         DEFAULT_MEMORY_BYTES);
    // A third of the agent's budget is left for other captures.
    uint64_t agent_bytes = memory_budget_state().budget_bytes;
    settings->memory_budget_bytes =
        MAX(agent_bytes ? MIN(bytes, agent_bytes / 3 * 2) : bytes, LIMIT_MEMORY_BUDGET_MIN_BYTES);
  }
  if (!store_id_is_valid(settings->id))
    return ERROR(error, -EINVAL,
                 "'%s' cannot be a recorder's id; use letters, digits, '.', '_' and '-', and begin "
                 "with a letter or a digit",
                 settings->id);
  if (settings->memory_budget_bytes < LIMIT_MEMORY_BUDGET_MIN_BYTES)
    return ERROR(error, -EINVAL, "a recorder's memory budget must be at least %u MiB",
                 LIMIT_MEMORY_BUDGET_MIN_BYTES / MIB);
  return 0;
}

// Finds or makes the stopped recorder that is to have these settings.
static int choose_flight(const sonde_StoredRecorder *stored, struct flight **flight,
                         struct error *error) {
  *flight = flights_find(stored->settings.id, error);
  if (!*flight)
    return flight_new(stored, (struct store_summary){0}, flight, error);
  if ((*flight)->state != FLIGHT_STOPPED)
    return ERROR(error, -EEXIST,
                 "recorder '%s' is already running; stop it first, or give this one another --id",
                 stored->settings.id);
  return 0;
}

static void start(struct sonde_call *call, const void *request) {
  sonde_StoredRecorder stored;
  struct flight *flight = NULL;
  struct error error;
  int result = is_lasting ? fill_in(request, &stored, &error)
                          : ERROR(&error, -EOPNOTSUPP,
                                  "a recorder needs a lasting agent, and this one ends with its "
                                  "session; use one that was started with --listen");
  if (result < 0 || (result = choose_flight(&stored, &flight, &error)) < 0)
    host->fail(call, result, "%s", error.message);
  else
    flight_start(flight, &stored, call);
}

static int list_produce(void *context UNUSED, struct buffer *out, struct error *error UNUSED) {
  for (const struct flight *flight = NULL; (flight = flights_next(flight));) {
    sonde_Recorder description;
    flight_describe(flight, &description);
    record_append_message(out, sonde_RecorderRecord_RECORDER_RECORD_RECORDER, sonde_Recorder_fields,
                          &description);
  }
  return PUMP_DONE;
}

static void list(struct sonde_call *call, const void *request UNUSED) {
  pump_start(host, call, list_produce, free, NULL);
}

static void dump(struct sonde_call *call, const void *request) {
  dump_start(host, call, request);
}

static void stop(struct sonde_call *call, const void *message) {
  const sonde_RecorderStop *request = message;
  struct error error;
  struct flight *flight = flights_find(request->id, &error);
  if (!flight)
    host->fail(call, -ENOENT, "%s", error.message);
  else if (flight->call)
    host->fail(call, -EBUSY, "recorder '%s' is starting or stopping; try again",
               flight->stored.settings.id);
  else
    flight_stop(flight, request->discard, call);
}

static void open_module(struct sonde_call *call, const void *request) {
  lookup_start(host, call, request);
}

// Caches first, then the oldest history of any recorder.
static void evict(uint64_t bytes) {
  for (struct flight *flight = NULL; (flight = flights_next(flight));)
    shelf_drop_caches(&flight->tape.shelf);
  for (uint64_t freed = 0; freed < bytes;) {
    struct tape *victim = NULL;
    for (struct flight *flight = NULL; (flight = flights_next(flight));) {
      const struct segment *oldest = history_oldest(&flight->tape.history);
      if (oldest && !oldest->is_open &&
          (!victim || oldest->first_unix_ns < history_oldest(&victim->history)->first_unix_ns))
        victim = &flight->tape;
    }
    if (!victim)
      return;
    freed += history_oldest(&victim->history)->capacity;
    tape_evict(victim);
  }
}

static uint64_t evictable(void) {
  uint64_t bytes = 0;
  for (const struct flight *flight = NULL; (flight = flights_next(flight));) {
    const struct segment *open = history_open_segment(&flight->tape.history);
    bytes += flight->tape.history.bytes - (open ? open->capacity : 0);
  }
  return bytes;
}

static bool processes_are_the_same(const sonde_StoredRecorder *stored, const uint32_t *ids,
                                   size_t count) {
  for (size_t i = 0; i < count; i++) {
    struct proc_stat stat;
    if (strcmp(stored->boot_id, boot_id()) != 0 || proc_stat_read(ids[i], &stat) < 0 ||
        stat.start_boot_ns > stored->start_boot_ns)
      return false;
  }
  return true;
}

static int load_stored(struct error *error) {
  for (uint64_t index = 0;; index++) {
    struct store_answer answer;
    store_ask_now(&(struct store_request){STORE_LIST, .sequence = index}, &answer);
    if (answer.reply.result == -ENOENT)
      return 0;
    sonde_StoredRecorder stored;
    if (answer.reply.result < 0 ||
        !record_decode(answer.payload, sonde_StoredRecorder_fields, &stored))
      return ERROR(error, -EIO, "cannot read the stored recorders: %s", answer.reply.error.message);
    struct flight *flight;
    int result = flight_new(&stored, answer.reply.summary, &flight, error);
    if (result < 0)
      return result;
  }
}

static void resume(struct flight *flight) {
  sonde_StoredRecorder *stored = &flight->stored;
  const sonde_Target *target = &stored->settings.target;
  const char *reason = stored->is_stopped      ? "it was stopped before the agent started"
                       : !is_lasting           ? "this agent only reads its history"
                       : stored->is_configured ? "it is no longer in the agent's configuration"
                       : !processes_are_the_same(stored, target->pids, target->pids_count) ||
                               !processes_are_the_same(stored, target->tids, target->tids_count)
                           ? "its target has ended"
                           : NULL;
  if (!reason) {
    flight_start(flight, stored, NULL);
    return;
  }
  stored->is_stopped = true;
  error_format(&flight->reason, "%s", reason);
}

int recorder_configure(const struct recorder_settings *settings, struct error *error) {
  flights_init(host, settings->source);
  is_lasting = settings->is_lasting;
  int result = 0;
  if (settings->state_folder)
    result = store_open(host, settings->state_folder,
                        settings->state_bytes ? settings->state_bytes : DEFAULT_STATE_BYTES, error);
  if (result == 0 && settings->state_folder)
    result = load_stored(error);
  for (size_t i = 0; result == 0 && is_lasting && i < settings->configured_count; i++) {
    sonde_StoredRecorder stored;
    struct flight *flight = NULL;
    if ((result = fill_in(&settings->configured[i], &stored, error)) == 0 &&
        (result = choose_flight(&stored, &flight, error)) == 0) {
      stored.is_configured = true;
      flight_start(flight, &stored, NULL);
    } else if (result == -EBUSY) {
      // Stored ones have taken the places, and only a running agent can discard those.
      log_error("recorder %s is not started: %s", stored.settings.id, error->message);
      result = 0;
    }
  }
  for (struct flight *flight = NULL; result == 0 && (flight = flights_next(flight));)
    if (flight->state == FLIGHT_STOPPED)
      resume(flight);
  return result;
}

static void give_up(void *context UNUSED) {
  log_error("the disk of the state folder is not answering; the latest history is not stored");
  has_given_up = true;
}

void recorder_shut_down(void) {
  if (!flights_next(NULL) && store_is_idle())
    return;
  for (struct flight *flight = NULL; (flight = flights_next(flight));)
    flight_stop(flight, false, NULL);
  host->job_at(shutdown_deadline, clock_now_ns() + LIMIT_STORE_WAIT_MS * NS_PER_MS);
}

bool recorder_is_busy(void) {
  for (const struct flight *flight = NULL; (flight = flights_next(flight));)
    if (flight->capture || (!has_given_up && !flight_is_idle(flight)))
      return true;
  return !has_given_up && !store_is_idle();
}

static int recorder_init(const struct sonde_host *given) {
  host = given;
  memory_budget_on_pressure(evict, evictable);
  shutdown_deadline = host->job_new(give_up, NULL);
  return shutdown_deadline ? 0 : -ENOMEM;
}

static void recorder_deinit(void) {
  while (flights_next(NULL))
    flight_free(flights_next(NULL));
  store_close();
  host->job_free(shutdown_deadline);
}

static const struct sonde_method methods[] = {
    {.name = "Start",
     .id = sonde_RecorderMethod_RECORDER_START,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_RecorderStart),
     .reply_type = sonde_Recorder_fields,
     .handle = start},
    {.name = "List",
     .id = sonde_RecorderMethod_RECORDER_LIST,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_STATUS,
     .handle = list},
    {.name = "Dump",
     .id = sonde_RecorderMethod_RECORDER_DUMP,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_RecorderDump),
     .reply_type = sonde_RecorderWindow_fields,
     .end_type = sonde_RecorderDumped_fields,
     .handle = dump},
    {.name = "Stop",
     .id = sonde_RecorderMethod_RECORDER_STOP,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_RecorderStop),
     .reply_type = sonde_Recorder_fields,
     .handle = stop},
    {.name = "OpenModule",
     .id = sonde_RecorderMethod_RECORDER_OPEN_MODULE,
     .flags = SONDE_METHOD_DURING_SHUTDOWN,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_RecorderModule),
     .reply_type = sonde_Module_fields,
     .handle = open_module},
};

const struct sonde_backend recorder_backend = {
    SONDE_BACKEND_HEADER,   .name = "recorder",    .version = 1,
    SONDE_METHODS(methods), .init = recorder_init, .deinit = recorder_deinit,
};
