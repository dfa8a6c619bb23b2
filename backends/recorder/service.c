#include "backends/recorder/service.h"

#include "backends/recorder/dump.h"
#include "backends/recorder/listing.h"
#include "backends/recorder/lookup.h"
#include "backends/recorder/recorder.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/text.h"
#include "budget/memory_budget.h"
#include "profile/long_wait.h"
#include "proto/frame.h"
#include "proto/record.h"
#include <errno.h>

enum {
  DEFAULT_HZ = 19, // a prime, so that it falls in step with nothing
  DEFAULT_KEEP_S = 24 * 3600,
  DEFAULT_CPU_PERCENT = 1,
  DEFAULT_MEMORY_BYTES = 32 * MIB,
  DEFAULT_MEMORY_BYTES_PER_CPU = 2304 * KIB, // of which half can be rings
  DEFAULT_STATE_BYTES = 256 * MIB,
  CHECK_INTERVAL_MS = 5000,
};

static const struct sonde_host *host;
static bool is_daemon, has_given_up;
static struct sonde_job *shutdown_deadline, *check_timer;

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
  if (settings->longer_than_ns && !settings->wall_clock)
    return ERROR(error, -EINVAL, "only a recorder in wall mode keeps waits");
  if (settings->wall_clock && settings->target.cpus[0])
    return ERROR(error, -EINVAL, "wall mode cannot keep to some CPUs: a waiting thread is on none");
  if (settings->wall_clock && !settings->longer_than_ns)
    settings->longer_than_ns = DEFAULT_LONGER_THAN_MS * NS_PER_MS;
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

static bool target_is_the_same(const sonde_StoredRecorder *earlier, const sonde_Target *target) {
  AUTO_BUFFER struct buffer old = {0};
  AUTO_BUFFER struct buffer new = {0};
  return message_append(&old, sonde_Target_fields, &earlier->settings.target) &&
         message_append(&new, sonde_Target_fields, target) && old.size &&
         old.size == new.size &&memcmp(old.data, new.data, old.size) == 0 &&
         processes_are_the_same(earlier, target->pids, target->pids_count) &&
         processes_are_the_same(earlier, target->tids, target->tids_count);
}

// Finds or makes the stopped recorder that is to have these settings.
static int choose_recorder(sonde_StoredRecorder *stored, struct recorder **recorder,
                           struct error *error) {
  *recorder = recorders_find(stored->settings.id, error);
  if (!*recorder)
    return recorder_new(stored, (struct store_summary){0}, recorder, error);
  if ((*recorder)->state != RECORDER_STOPPED)
    return ERROR(error, -EEXIST,
                 "recorder '%s' is already running; stop it first, or give this one another --id",
                 stored->settings.id);
  const sonde_StoredRecorder *earlier = &(*recorder)->stored;
  stored->target_since_unix_ns = target_is_the_same(earlier, &stored->settings.target)
                                     ? earlier->target_since_unix_ns
                                     : clock_read_ns(CLOCK_REALTIME);
  return 0;
}

static void start(struct sonde_call *call, const void *request) {
  sonde_StoredRecorder stored;
  struct recorder *recorder = NULL;
  struct error error;
  int result = is_daemon ? fill_in(request, &stored, &error)
                         : ERROR(&error, -EOPNOTSUPP,
                                 "a recorder needs a daemon, and this agent ends with its "
                                 "session; use one that was started with --listen");
  if (result < 0 || (result = choose_recorder(&stored, &recorder, &error)) < 0)
    host->fail(call, result, "%s", error.message);
  else
    recorder_start(recorder, &stored, call);
}

static void list(struct sonde_call *call, const void *request UNUSED) {
  listing_start(host, call);
}

static void dump(struct sonde_call *call, const void *request) {
  dump_start(host, call, request);
}

static void stop(struct sonde_call *call, const void *message) {
  const sonde_RecorderStop *request = message;
  struct error error;
  struct recorder *recorder = recorders_find(request->id, &error);
  if (!recorder)
    host->fail(call, -ENOENT, "%s", error.message);
  else if (recorder->call)
    host->fail(call, -EBUSY, "recorder '%s' is starting or stopping; try again",
               recorder->stored.settings.id);
  else
    recorder_stop(recorder, request->discard, call);
}

static void open_module(struct sonde_call *call, const void *request) {
  lookup_start(host, call, request);
}

// Caches first, then the oldest history of any recorder.
static void evict(uint64_t bytes) {
  for (struct recorder *recorder = NULL; (recorder = recorders_next(recorder));)
    module_cache_shrink(&recorder->writer.cache);
  for (uint64_t freed = 0; freed < bytes;) {
    struct segment_writer *victim = NULL;
    for (struct recorder *recorder = NULL; (recorder = recorders_next(recorder));) {
      const struct segment *oldest = history_oldest(&recorder->writer.history);
      if (oldest && !oldest->is_open &&
          (!victim || oldest->first_unix_ns < history_oldest(&victim->history)->first_unix_ns))
        victim = &recorder->writer;
    }
    if (!victim)
      return;
    freed += history_oldest(&victim->history)->capacity;
    segment_writer_evict(victim);
  }
}

static uint64_t evictable(void) {
  uint64_t bytes = 0;
  for (const struct recorder *recorder = NULL; (recorder = recorders_next(recorder));) {
    const struct segment *open = history_open_segment(&recorder->writer.history);
    bytes += recorder->writer.history.bytes - (open ? open->capacity : 0);
  }
  return bytes;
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
    struct recorder *recorder;
    int result = recorder_new(&stored, answer.reply.summary, &recorder, error);
    if (result < 0)
      return result;
  }
}

static void resume(struct recorder *recorder) {
  sonde_StoredRecorder *stored = &recorder->stored;
  const sonde_Target *target = &stored->settings.target;
  const char *reason = stored->is_stopped      ? "it was stopped before the agent started"
                       : !is_daemon            ? "this agent only reads its history"
                       : stored->is_configured ? "it is no longer in the agent's configuration"
                       : !processes_are_the_same(stored, target->pids, target->pids_count) ||
                               !processes_are_the_same(stored, target->tids, target->tids_count)
                           ? "its target has ended"
                           : NULL;
  if (!reason) {
    recorder_start(recorder, stored, NULL);
    return;
  }
  stored->is_stopped = true;
  error_format(&recorder->reason, "%s", reason);
}

static void store_again(void) {
  if (!is_daemon || !recorders_next(NULL))
    return;
  log_info("the state folder may lack files; storing again what the agent has in memory");
  for (struct recorder *recorder = NULL; (recorder = recorders_next(recorder));)
    recorder_store_again(recorder);
}

// A recorder that is not sampling writes nothing, and so would never learn of a loss.
static void check_store(void *context UNUSED) {
  if (recorders_next(NULL) && store_is_idle())
    store_ask(&(struct store_request){STORE_CHECK}, NULL, 0, -1, NULL, NULL);
  host->job_at(check_timer, clock_now_ns() + CHECK_INTERVAL_MS * NS_PER_MS);
}

int recorder_service_configure(const struct recorder_service_settings *settings,
                               struct error *error) {
  recorders_init(host, settings->source);
  is_daemon = settings->is_daemon;
  int result = 0;
  if (settings->state_folder)
    result = store_open(host, settings->state_folder,
                        settings->state_bytes ? settings->state_bytes : DEFAULT_STATE_BYTES,
                        store_again, error);
  if (result == 0 && settings->state_folder)
    result = load_stored(error);
  for (size_t i = 0; result == 0 && is_daemon && i < settings->configured_count; i++) {
    sonde_StoredRecorder stored;
    struct recorder *recorder = NULL;
    if ((result = fill_in(&settings->configured[i], &stored, error)) == 0 &&
        (result = choose_recorder(&stored, &recorder, error)) == 0) {
      stored.is_configured = true;
      recorder_start(recorder, &stored, NULL);
    } else if (result == -EBUSY) {
      // Stored ones have taken the places, and only a running agent can discard those.
      log_error("recorder %s is not started: %s", stored.settings.id, error->message);
      result = 0;
    }
  }
  for (struct recorder *recorder = NULL; result == 0 && (recorder = recorders_next(recorder));)
    if (recorder->state == RECORDER_STOPPED)
      resume(recorder);
  if (result == 0 && is_daemon && store_is_open())
    check_store(NULL);
  return result;
}

static void give_up(void *context UNUSED) {
  log_error("the disk of the state folder is not answering; the latest history is not stored");
  has_given_up = true;
}

void recorder_service_shut_down(void) {
  if (!recorders_next(NULL) && store_is_idle())
    return;
  host->job_stop(check_timer);
  if (is_daemon && store_is_open())
    store_ask(&(struct store_request){STORE_LAST_CHECK}, NULL, 0, -1, NULL, NULL);
  for (struct recorder *recorder = NULL; (recorder = recorders_next(recorder));) {
    archive_retry(&recorder->writer.archive);
    recorder_stop(recorder, false, NULL);
  }
  host->job_at(shutdown_deadline, clock_now_ns() + LIMIT_STORE_WAIT_MS * NS_PER_MS);
}

bool recorder_service_is_busy(void) {
  for (const struct recorder *recorder = NULL; (recorder = recorders_next(recorder));)
    if (recorder->capture || (!has_given_up && !recorder_is_idle(recorder)))
      return true;
  return !has_given_up && !store_is_idle();
}

static int service_init(const struct sonde_host *given) {
  host = given;
  memory_budget_on_pressure(evict, evictable);
  shutdown_deadline = host->job_new(give_up, NULL);
  check_timer = host->job_new(check_store, NULL);
  return shutdown_deadline && check_timer ? 0 : -ENOMEM;
}

static void service_deinit(void) {
  while (recorders_next(NULL))
    recorder_free(recorders_next(NULL));
  store_close();
  host->job_free(shutdown_deadline);
  host->job_free(check_timer);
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
    SONDE_BACKEND_HEADER,   .name = "recorder",   .version = 1,
    SONDE_METHODS(methods), .init = service_init, .deinit = service_deinit,
};
