// A module for sonded that serves the kernel's pressure-stall counters.
#include "pressure.pb.h"
#include <errno.h>
#include <fcntl.h>
#include <pb_encode.h>
#include <sonde/backend.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CURE "the kernel needs CONFIG_PSI, and perhaps psi=1 on its command line"

enum {
  SHORTEST_INTERVAL_MS = 10,
  RECORD_BYTES = pressure_Reading_size + 8, // with its tag and length
};

struct watch {
  struct sonde_call *call;
  struct sonde_job *job;
  pressure_WatchRequest request;
  uint32_t sent;
};

static const struct sonde_host *host;

static uint64_t total_us(const char *text, const char *kind) {
  const char *line = strstr(text, kind), *total = line ? strstr(line, "total=") : NULL;
  return total ? strtoull(total + strlen("total="), NULL, 10) : 0;
}

// These files never block, so they can be read on the agent's one thread.
static int stalls_read(const char *path, pressure_Stalls *stalls) {
  char text[256] = "";
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0)
    return -errno;
  int result = read(fd, text, sizeof text - 1) < 0 ? -errno : 0;
  close(fd);
  *stalls = (pressure_Stalls){total_us(text, "some "), total_us(text, "full ")};
  return result;
}

static int reading_take(pressure_Reading *reading) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *reading = (pressure_Reading){.has_cpu = true, .has_memory = true, .has_io = true};
  reading->time_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
  int result = stalls_read("/proc/pressure/cpu", &reading->cpu);
  if (result == 0)
    result = stalls_read("/proc/pressure/memory", &reading->memory);
  return result == 0 ? stalls_read("/proc/pressure/io", &reading->io) : result;
}

static void fail_to_read(struct sonde_call *call, int error) {
  host->fail(call, error, "cannot read /proc/pressure: %s; " CURE, strerror(-error));
}

static void read_once(struct sonde_call *call, const void *request) {
  (void)request;
  pressure_Reading reading;
  int result = reading_take(&reading);
  if (result < 0)
    fail_to_read(call, result);
  else
    host->reply(call, &reading);
}

static void watch_free(struct watch *watch) {
  host->job_free(watch->job);
  free(watch);
}

static void watch_end(void *context) {
  struct watch *watch = context;
  host->stream_end(watch->call, NULL);
  watch_free(watch);
}

static void watch_tick(void *context) {
  struct watch *watch = context;
  pressure_Reading reading;
  int result = reading_take(&reading);
  if (result < 0) {
    fail_to_read(watch->call, result);
    watch_free(watch);
    return;
  }
  // Nothing is queued for a slow client: these are totals, so the next reading covers the gap.
  uint8_t record[RECORD_BYTES];
  pb_ostream_t out = pb_ostream_from_buffer(record, sizeof record);
  if (pb_encode_tag(&out, PB_WT_STRING, pressure_Readings_reading_tag) &&
      pb_encode_submessage(&out, pressure_Reading_fields, &reading) &&
      host->stream_room(watch->call) >= out.bytes_written) {
    host->stream_write(watch->call, record, out.bytes_written);
    watch->sent++;
  }
  if (watch->request.count && watch->sent == watch->request.count)
    watch_end(watch);
  else
    host->job_at(watch->job, reading.time_ns + watch->request.interval_ms * UINT64_C(1000000));
}

static void watch_start(struct sonde_call *call, const void *message) {
  static const struct sonde_call_observer observer = {.cancelled = watch_end};
  const pressure_WatchRequest *request = message;
  if (request->interval_ms < SHORTEST_INTERVAL_MS) {
    host->fail(call, -EINVAL, "interval_ms must be at least %d", SHORTEST_INTERVAL_MS);
    return;
  }
  struct watch *watch = malloc(sizeof *watch);
  struct sonde_job *job = watch ? host->job_new(watch_tick, watch) : NULL;
  if (!job) {
    free(watch);
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *watch = (struct watch){.call = call, .job = job, .request = *request};
  host->observe(call, &observer, watch);
  host->reply(call, NULL);
  watch_tick(watch);
}

static int pressure_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

static void pressure_probe(struct sonde_probe *probe) {
  pressure_Reading reading;
  bool works = reading_take(&reading) == 0;
  host->report(probe, "pressure-stall counters", works, works ? "" : CURE);
}

static const struct sonde_method methods[] = {
    {.name = "Read",
     .id = pressure_Method_READ,
     .rights = SONDE_RIGHT_STATUS,
     .reply_type = pressure_Reading_fields,
     .handle = read_once},
    {.name = "Watch",
     .id = pressure_Method_WATCH,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_STATUS,
     SONDE_REQUEST(pressure_WatchRequest),
     .handle = watch_start},
};

__attribute__((visibility("default"))) const struct sonde_backend sonde_backend = {
    SONDE_BACKEND_HEADER,   .name = "pressure",    .version = 1,
    SONDE_METHODS(methods), .init = pressure_init, .probe = pressure_probe,
};
