#include "stream/driver_pump.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/text.h"
#include "budget/cpu_budget.h"
#include "budget/memory_budget.h"
#include "loop/loop.h"
#include "process/procfs.h"
#include "stream/fifo.h"
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

// Limit: trace and gator captures at once. Past it: refused.
#define LIMIT_DRIVER_CAPTURES 16U
// Limit: the least FIFO. Past it: less is refused.
#define LIMIT_DRIVER_FIFO_MIN_BYTES (128 * KIB)
// Limit: the FIFO. Past it: refused.
#define LIMIT_DRIVER_FIFO_BYTES (256 * MIB)
// Limit: formats and names ahead of the data. Past it: the capture fails.
#define LIMIT_DRIVER_PREAMBLE_BYTES (32 * MIB)
// Limit: the least flush interval. Past it: less is refused.
#define LIMIT_DRIVER_FLUSH_MIN_MS 1U
// Limit: the flush interval. Past it: refused.
#define LIMIT_DRIVER_FLUSH_MS 10000U
// Limit: for a driver to make progress once told to stop. Past it: the capture fails.
#define LIMIT_DRIVER_SILENCE_MS 15000U

enum {
  DEFAULT_FIFO_BYTES = 8 * MIB,
  DEFAULT_FLUSH_INTERVAL_MS = 100,
  BATCH_BYTES = 64 * KIB, // worth sending before the flush interval is over
  READ_ROOM_BYTES = DRIVER_READ_BYTES + KIB,
  // The last close of a driver's file can block, so it must be the helper's. The reactor lets go
  // of a file only in the turn after its poll was stopped.
  LET_GO_MS = 1,
};

// In order. A failure or an early cancel skips to PUMP_RELEASING.
enum pump_state {
  PUMP_PREPARING,
  PUMP_STARTING,
  PUMP_RUNNING,
  PUMP_STOPPING,
  PUMP_DRAINING,
  PUMP_RELEASING,
  PUMP_LETTING_GO,
  PUMP_REAPING,
  PUMP_ENDING,
};

struct driver_pump {
  const struct sonde_host *host;
  struct sonde_call *call;
  const struct driver_source *source;
  void *context;
  sonde_DriverOptions options;
  enum pump_state state;
  struct sonde_job *job, *helper_job;
  uint32_t helper_pid; // 0 once reaped
  int helper_fd;       // -1 once it has said everything
  bool has_replied, has_totals, was_helper_killed, has_swept;
  bool is_admitted, has_default_fifo;
  uint64_t driver_bytes, reserved_bytes;

  struct fifo fifo;
  size_t preamble_bytes; // at the front of the FIFO, and not counted against its limit
  size_t due_bytes;      // at the front of the FIFO, and not to wait for more
  uint64_t start_ns, start_cpu_ns, end_ns, flush_ns;
  uint64_t deadline_ns; // of the current state, from PUMP_STOPPING on
  struct loop_stall_meter stall_meter;
  sonde_DriverTotals totals;
  struct helper_failure failure;
};

static uint32_t pump_count;

void driver_pump_wake(struct driver_pump *pump) {
  pump->host->job_at(pump->job, 0);
}

uint64_t driver_pump_flush_interval_ns(const struct driver_pump *pump) {
  return pump->options.flush_interval_ns;
}

// What the FIFO already holds is resident, and so counted.
static void pump_update_reservation(struct driver_pump *pump) {
  uint64_t bytes = 0, fifo_bytes = pump->options.fifo_bytes;
  if (pump->is_admitted && pump->state < PUMP_ENDING)
    bytes =
        pump->driver_bytes + fifo_bytes - MIN(fifo_bytes, pump->fifo.size - pump->preamble_bytes);
  memory_budget_release(pump->reserved_bytes);
  memory_budget_reserve(bytes);
  pump->reserved_bytes = bytes;
}

uint64_t driver_pump_room(const struct driver_pump *pump) {
  uint64_t room = memory_budget_room();
  return room -
         MIN(room, pump->has_default_fifo ? LIMIT_DRIVER_FIFO_MIN_BYTES : pump->options.fifo_bytes);
}

int driver_pump_admit(struct driver_pump *pump, uint64_t driver_bytes, struct error *error) {
  pump->is_admitted = false;
  pump_update_reservation(pump);
  if (pump->has_default_fifo) {
    // Half, so that a default leaves room for the next capture.
    uint64_t room = memory_budget_room(), share = (room - MIN(room, driver_bytes)) / 2;
    pump->options.fifo_bytes =
        MAX(MIN(share, (uint64_t)DEFAULT_FIFO_BYTES), LIMIT_DRIVER_FIFO_MIN_BYTES);
  }
  int result = memory_budget_admit(driver_bytes + pump->options.fifo_bytes, error);
  pump->is_admitted = result == 0;
  pump->driver_bytes = driver_bytes;
  pump_update_reservation(pump);
  return result;
}

static void pump_renew_deadline(struct driver_pump *pump) {
  pump->deadline_ns = clock_now_ns() + LIMIT_DRIVER_SILENCE_MS * NS_PER_MS;
}

// The first failure is the cause. What is in the FIFO still goes out, ahead of it.
static void pump_fail(struct driver_pump *pump, int code, const char *sentence) {
  if (!pump->failure.code) {
    pump->failure.code = code;
    TEXT_COPY(pump->failure.error.message, sentence);
  }
  pump->state = MAX(pump->state, PUMP_RELEASING);
  driver_pump_wake(pump);
}

static void pump_leave_running(struct driver_pump *pump, const char *reason) {
  TEXT_COPY(pump->totals.end_reason, reason);
  pump->totals.duration_ns = clock_now_ns() - pump->start_ns;
  pump->state = PUMP_STOPPING;
  pump_renew_deadline(pump);
}

void driver_pump_stop(struct driver_pump *pump, const char *reason) {
  if (pump->state != PUMP_RUNNING)
    return;
  pump_leave_running(pump, reason);
  // Should the helper be gone, its socket will say so.
  helper_send(pump->helper_fd, HELPER_STOP, NULL, 0, -1);
  driver_pump_wake(pump);
}

void driver_pump_put(struct driver_pump *pump, unsigned type, const void *payload, size_t size) {
  uint8_t header[2 * VARINT_MAX_BYTES];
  fifo_append(&pump->fifo, header, (size_t)(varint_put(varint_put(header, type), size) - header));
  fifo_append(&pump->fifo, payload, size);
  pump->totals.fifo_peak_bytes =
      MAX(pump->totals.fifo_peak_bytes, pump->fifo.size - pump->preamble_bytes);
}

static void pump_begin(struct driver_pump *pump, const void *reply) {
  pump->host->reply(pump->call, reply);
  pump->has_replied = true;
  pump->start_ns = clock_now_ns();
  uint64_t duration_ns = pump->options.duration_ns;
  pump->end_ns =
      duration_ns ? pump->start_ns + MIN(duration_ns, UINT64_MAX - pump->start_ns) : UINT64_MAX;
  pump->state = pump->source->read ? PUMP_RUNNING : PUMP_RELEASING;
}

static void pump_hear_setup(struct driver_pump *pump, struct helper_packet *packet) {
  if (packet->type == HELPER_RECORDS) {
    fifo_append(&pump->fifo, packet->bytes, packet->size);
    pump->preamble_bytes = pump->fifo.size;
    if (pump->fifo.failed)
      pump_fail(pump, -ENOMEM, "the agent ran out of memory");
    else if (pump->preamble_bytes > LIMIT_DRIVER_PREAMBLE_BYTES)
      pump_fail(pump, -E2BIG, "there are too many events and threads to describe; choose fewer");
  } else if (packet->type == HELPER_DESCRIPTOR) {
    struct error error;
    int result =
        pump->source->adopt(pump->context, helper_fds_take(&packet->fds, 0), packet->bytes, &error);
    if (result < 0)
      pump_fail(pump, result, error.message);
  } else if (packet->type == HELPER_STARTED) {
    pump_begin(pump, packet->size ? packet->bytes : NULL);
  }
}

static void pump_hear(struct driver_pump *pump, struct helper_packet *packet) {
  if (packet->type == HELPER_FAILED) {
    const struct helper_failure *failure = (const void *)packet->bytes;
    pump_fail(pump, failure->code, failure->error.message);
  } else if (packet->type == HELPER_TOTALS) {
    sonde_DriverTotals ours = pump->totals;
    memcpy(&pump->totals, packet->bytes, sizeof pump->totals);
    TEXT_COPY(pump->totals.end_reason, ours.end_reason);
    pump->totals.duration_ns = ours.duration_ns;
    pump->totals.fifo_peak_bytes = ours.fifo_peak_bytes;
    pump->has_totals = true;
  } else if (pump->state == PUMP_STARTING) {
    pump_hear_setup(pump, packet);
  } else if (packet->type == HELPER_STOPPED && pump->state == PUMP_STOPPING) {
    pump->state = PUMP_DRAINING;
  }
  helper_fds_close(&packet->fds);
}

static void pump_hang_up(struct driver_pump *pump) {
  pump->host->job_stop(pump->helper_job);
  fd_close(&pump->helper_fd);
}

static void helper_readable(void *context) {
  struct helper_packet packet;
  struct driver_pump *pump = context;
  driver_pump_wake(pump);
  int result;
  while ((result = helper_receive(pump->helper_fd, &packet)) > 0) {
    pump_hear(pump, &packet);
    if (pump->host->should_yield())
      break;
  }
  if (result > 0 || result == -EAGAIN)
    result = pump->host->job_watch(pump->helper_job, pump->helper_fd, POLLIN, false);
  else if (result == 0)
    result = -EPIPE;
  if (result == 0)
    return;
  pump_hang_up(pump);
  if (result != -EPIPE)
    pump_fail(pump, result, "the agent ran out of descriptors or memory");
  else if (!pump->has_totals)
    pump_fail(pump, -EIO, "the agent's helper process ended unexpectedly");
}

static void helper_exited(void *context, uint32_t pid UNUSED, int status) {
  struct driver_pump *pump = context;
  pump->helper_pid = 0;
  pump->was_helper_killed = WIFSIGNALED(status);
  agent_cpu_budget_add(reaper_child_cpu_ns());
  driver_pump_wake(pump);
}

static int pump_spawn(struct driver_pump *pump, const char *name, const void *request, size_t size,
                      int fd, struct error *error) {
  struct helper_launch launch = {name, request, size, fd, helper_exited, pump};
  int result = helper_spawn(&launch, &pump->helper_pid);
  // A fork past a limit on processes gives EAGAIN, which would ask for another turn without end.
  if (result < 0)
    return ERROR(error, result == -EAGAIN ? -ENOSPC : result, "cannot start a helper process: %s",
                 strerror(-result));
  pump->helper_fd = result;
  pump->host->job_at(pump->helper_job, 0);
  return 0;
}

int driver_pump_spawn(struct driver_pump *pump, const void *request, size_t size, int fd,
                      struct error *error) {
  return pump_spawn(pump, pump->source->helper_name, request, size, fd, error);
}

static bool pump_is_full(const struct driver_pump *pump) {
  return pump->fifo.size - pump->preamble_bytes + READ_ROOM_BYTES > pump->options.fifo_bytes;
}

// Sends what is due, as far as the client takes it.
static void pump_send(struct driver_pump *pump) {
  bool is_running = pump->state == PUMP_RUNNING;
  if (!pump->has_replied || (is_running && pump->options.one_shot))
    return;
  if (!is_running || pump->fifo.size >= BATCH_BYTES || pump_is_full(pump))
    pump->due_bytes = pump->fifo.size;
  for (size_t room; pump->due_bytes && (room = pump->host->stream_room(pump->call));) {
    size_t size;
    const uint8_t *data = fifo_peek(&pump->fifo, &size);
    size = MIN(size, room);
    pump->host->stream_write(pump->call, data, size);
    fifo_consume(&pump->fifo, size);
    pump->due_bytes -= MIN(pump->due_bytes, size);
    pump->preamble_bytes -= MIN(pump->preamble_bytes, size);
    if (pump->host->should_yield()) {
      driver_pump_wake(pump);
      return;
    }
  }
}

// Returns false if it gave way with more to read.
static bool pump_read(struct driver_pump *pump) {
  struct error error;
  int result = DRIVER_READ_MORE;
  while (result == DRIVER_READ_MORE && !pump_is_full(pump)) {
    size_t before = pump->fifo.size;
    result = pump->source->read(pump->context, pump->state == PUMP_DRAINING, &error);
    if (pump->fifo.failed)
      result = ERROR(&error, -ENOMEM, "the agent ran out of memory");
    if (pump->state == PUMP_DRAINING && pump->fifo.size > before)
      pump_renew_deadline(pump);
    pump_send(pump);
    if (result == DRIVER_READ_MORE && pump->host->should_yield())
      return false;
  }
  if (result < 0) {
    pump_fail(pump, result, error.message);
  } else if (result == DRIVER_READ_END) {
    if (pump->state == PUMP_RUNNING)
      pump_leave_running(pump, "driver");
    pump->state = PUMP_RELEASING;
  }
  return true;
}

// Each step returns when it next has to run: 0 for at once, UINT64_MAX for when it is woken.

static uint64_t step_prepare(struct driver_pump *pump) {
  struct error error;
  int result = pump->source->prepare(pump->context, pump, &error);
  if (result == 0)
    pump->state = PUMP_STARTING;
  else if (result != -EAGAIN)
    pump_fail(pump, result, error.message);
  return 0;
}

static uint64_t step_start(struct driver_pump *pump UNUSED) {
  return UINT64_MAX;
}

static uint64_t step_run(struct driver_pump *pump) {
  bool has_read_all = pump_read(pump);
  uint64_t now_ns = clock_now_ns();
  if (has_read_all && now_ns >= pump->flush_ns) {
    pump->flush_ns = now_ns + pump->options.flush_interval_ns;
    pump->due_bytes = pump->fifo.size;
  }
  if (now_ns >= pump->end_ns)
    driver_pump_stop(pump, "duration");
  if (pump->options.one_shot && pump_is_full(pump))
    driver_pump_stop(pump, "full");
  return has_read_all && pump->state == PUMP_RUNNING ? MIN(pump->end_ns, pump->flush_ns) : 0;
}

static uint64_t step_drain(struct driver_pump *pump) {
  if (!pump_read(pump) || pump->state > PUMP_DRAINING)
    return 0;
  // A wait for the client is not the driver's fault.
  if (pump_is_full(pump))
    pump_renew_deadline(pump);
  if (clock_now_ns() < pump->deadline_ns)
    return pump->deadline_ns;
  pump_fail(pump, -ETIMEDOUT, "the driver did not finish after it was told to stop");
  return 0;
}

static uint64_t step_release(struct driver_pump *pump) {
  pump->source->release(pump->context);
  pump->state = PUMP_LETTING_GO;
  pump->deadline_ns = 0;
  return 0;
}

static uint64_t step_let_go(struct driver_pump *pump) {
  if (!pump->deadline_ns)
    pump->deadline_ns = clock_now_ns() + LET_GO_MS * NS_PER_MS;
  if (clock_now_ns() < pump->deadline_ns)
    return pump->deadline_ns;
  if (pump->helper_fd >= 0)
    shutdown(pump->helper_fd, SHUT_WR);
  pump->state = PUMP_REAPING;
  pump_renew_deadline(pump);
  return 0;
}

static uint64_t step_reap(struct driver_pump *pump) {
  if (pump->helper_pid || pump->helper_fd >= 0) {
    if (clock_now_ns() < pump->deadline_ns)
      return pump->deadline_ns;
    // Killing it would leave the driver as it is. It cleans up if the driver ever lets it.
    pump_fail(pump, -ETIMEDOUT, "the driver does not answer; it is cleaned up once it does");
    if (pump->helper_pid)
      reaper_forget(pump->helper_pid);
    pump_hang_up(pump);
  } else if (pump->was_helper_killed && pump->source->sweeper_name && !pump->has_swept) {
    // Should this fail too, the next capture sweeps.
    pump->has_swept = true;
    pump_spawn(pump, pump->source->sweeper_name, "", 1, -1, &(struct error){0});
    pump_renew_deadline(pump);
    return 0;
  }
  pump->state = PUMP_ENDING;
  return 0;
}

static void pump_free(struct driver_pump *pump) {
  loop_stall_meter_stop(&pump->stall_meter);
  pump->host->job_free(pump->job);
  pump->host->job_free(pump->helper_job);
  memory_budget_release(pump->reserved_bytes);
  fifo_free(&pump->fifo);
  free(pump);
  pump_count--;
}

static void pump_end(struct driver_pump *pump) {
  sonde_DriverTotals *totals = &pump->totals;
  totals->agent_cpu_ns += clock_cpu_ns() - pump->start_cpu_ns;
  totals->agent_peak_rss_bytes += proc_own_memory_bytes("VmHWM");
  totals->longest_stall_ns = pump->stall_meter.longest_ns;
  if (pump->failure.code)
    pump->host->fail(pump->call, pump->failure.code, "%s", pump->failure.error.message);
  else
    pump->host->stream_end(pump->call, totals);
  pump_free(pump);
}

static void pump_run(void *context) {
  static uint64_t (*const steps[])(struct driver_pump * pump) = {
      [PUMP_PREPARING] = step_prepare, [PUMP_STARTING] = step_start,
      [PUMP_RUNNING] = step_run,       [PUMP_STOPPING] = step_drain,
      [PUMP_DRAINING] = step_drain,    [PUMP_RELEASING] = step_release,
      [PUMP_LETTING_GO] = step_let_go, [PUMP_REAPING] = step_reap,
  };
  struct driver_pump *pump = context;
  if (pump->state != PUMP_ENDING) {
    uint64_t next_ns = steps[pump->state](pump);
    if (next_ns != UINT64_MAX)
      pump->host->job_at(pump->job, next_ns);
  }
  bool was_full = pump_is_full(pump);
  pump_send(pump);
  pump_update_reservation(pump);
  if (pump->state == PUMP_ENDING && (!pump->has_replied || !pump->fifo.size))
    pump_end(pump);
  else if (was_full && !pump_is_full(pump))
    driver_pump_wake(pump);
}

static void pump_cancelled(void *context) {
  struct driver_pump *pump = context;
  if (pump->state < PUMP_RUNNING)
    pump_fail(pump, -ECANCELED, "the capture was stopped before it began");
  driver_pump_stop(pump, "stopped");
  driver_pump_wake(pump);
}

static void pump_writable(void *context) {
  struct driver_pump *pump = context;
  if (pump->due_bytes)
    driver_pump_wake(pump);
}

static int options_settle(sonde_DriverOptions *options, struct error *error) {
  if (!options->fifo_bytes)
    options->fifo_bytes = DEFAULT_FIFO_BYTES;
  if (!options->flush_interval_ns)
    options->flush_interval_ns = DEFAULT_FLUSH_INTERVAL_MS * NS_PER_MS;
  if (options->fifo_bytes < LIMIT_DRIVER_FIFO_MIN_BYTES ||
      options->fifo_bytes > LIMIT_DRIVER_FIFO_BYTES)
    return ERROR(error, -EINVAL, "the FIFO's size must be from %u KiB to %u MiB",
                 LIMIT_DRIVER_FIFO_MIN_BYTES / KIB, LIMIT_DRIVER_FIFO_BYTES / MIB);
  if (options->flush_interval_ns < LIMIT_DRIVER_FLUSH_MIN_MS * NS_PER_MS ||
      options->flush_interval_ns > LIMIT_DRIVER_FLUSH_MS * NS_PER_MS)
    return ERROR(error, -EINVAL, "the flush interval must be from %u ms to %u s",
                 LIMIT_DRIVER_FLUSH_MIN_MS, LIMIT_DRIVER_FLUSH_MS / 1000);
  if (pump_count > LIMIT_DRIVER_CAPTURES)
    return ERROR(error, -EBUSY, "the agent is already reading %u driver buffers, its limit",
                 LIMIT_DRIVER_CAPTURES);
  return 0;
}

void driver_pump_start(const struct sonde_host *host, struct sonde_call *call,
                       const sonde_DriverOptions *options, const struct driver_source *source,
                       void *context) {
  static const struct sonde_call_observer observer = {pump_cancelled, pump_writable};
  struct error error;
  int result = ERROR(&error, -ENOMEM, "the agent ran out of memory");
  struct driver_pump *pump = malloc(sizeof *pump);
  if (pump) {
    *pump = (struct driver_pump){host, call, source, context, *options, .helper_fd = -1};
    pump->has_default_fifo = !options->fifo_bytes;
    pump_count++;
    pump->job = host->job_new(pump_run, pump);
    pump->helper_job = host->job_new(helper_readable, pump);
    if (pump->job && pump->helper_job)
      result = options_settle(&pump->options, &error);
  }
  if (!pump || result < 0) {
    if (pump)
      pump_free(pump);
    source->release(context);
    host->fail(call, result, "%s", error.message);
    return;
  }
  pump->start_cpu_ns = clock_cpu_ns();
  loop_stall_meter_start(&pump->stall_meter);
  host->observe(call, &observer, pump);
  driver_pump_wake(pump);
}
