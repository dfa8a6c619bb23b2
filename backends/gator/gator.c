#include "backends/gator/gator.h"

#include "backends/gator/driver.h"
#include "base/text.h"
#include "stream/driver_pump.h"
#include <errno.h>
#include <poll.h>

enum {
  DEFAULT_VERSION = 21
};

struct source {
  sonde_GatorRequest request;
  struct driver_pump *pump;
  struct sonde_job *job;
  int pipe;
};

static const struct sonde_host *host;

static const char *own_root(void) {
  const char *root = getenv("SONDE_GATOR_ROOT");
  return root && root[0] ? root : "/dev/gator";
}

static int source_prepare(void *context, struct driver_pump *pump, struct error *error) {
  struct source *source = context;
  source->pump = pump;
  source->request.options.flush_interval_ns = driver_pump_flush_interval_ns(pump);
  int result = driver_pump_admit(pump, GATOR_PIPE_BYTES, error);
  return result < 0 ? result
                    : driver_pump_spawn(pump, &source->request, sizeof source->request, -1, error);
}

static void pipe_readable(void *context) {
  driver_pump_wake(((struct source *)context)->pump);
}

static int source_adopt(void *context, int fd, const void *description, struct error *error) {
  const sonde_GatorStarted *started = description;
  struct source *source = context;
  source->pipe = fd;
  source->job = host->job_new(pipe_readable, source);
  if (!source->job)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  // Only now is it known how much the helper reads at a time.
  return driver_pump_admit(source->pump, GATOR_PIPE_BYTES + started->buffer_bytes, error);
}

static int source_read(void *context, bool is_stopped UNUSED, struct error *error) {
  uint8_t bytes[DRIVER_READ_BYTES];
  struct source *source = context;
  ssize_t got = read(source->pipe, bytes, sizeof bytes);
  if (got > 0)
    driver_pump_put(source->pump, sonde_GatorRecord_GATOR_RECORD_DATA, bytes, (size_t)got);
  if (got >= 0)
    return got ? DRIVER_READ_MORE : DRIVER_READ_END;
  if (errno != EAGAIN && errno != EINTR)
    return ERROR(error, -errno, "cannot read the gator driver's data: %m");
  if (host->job_watch(source->job, source->pipe, POLLIN, false) < 0)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  return DRIVER_READ_IDLE;
}

static void source_release(void *context) {
  struct source *source = context;
  host->job_free(source->job);
  fd_close(&source->pipe);
  free(source);
}

static void start(struct sonde_call *call, const void *message) {
  static const struct driver_source kind = {gator_helper_name, source_prepare, source_adopt,
                                            source_read, source_release};
  const sonde_GatorRequest *request = message;
  // The agent writes to files below the root, so choosing it is as good as running a command.
  if (request->root[0] && !(host->session_rights(host->call_session(call)) & SONDE_RIGHT_EXECUTE)) {
    host->fail(call, -EACCES,
               "naming a gator root needs the 'execute' right; leave it out, and give the agent "
               "its root in SONDE_GATOR_ROOT");
    return;
  }
  struct source *source = malloc(sizeof *source);
  if (!source) {
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *source = (struct source){*request, .pipe = -1};
  if (!request->root[0])
    TEXT_COPY(source->request.root, own_root());
  if (!request->version)
    source->request.version = DEFAULT_VERSION;
  driver_pump_start(host, call, &request->options, &kind, source);
}

static int gator_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

static void gator_probe(struct sonde_probe *probe) {
  bool works = gator_driver_is_present(own_root());
  struct error cure;
  error_format(&cure,
               "there is none at %s; only `sonde gator` needs it, and SONDE_GATOR_ROOT names "
               "another place",
               own_root());
  host->report(probe, "Arm's gator driver", works, works ? "" : cure.message);
}

static const struct sonde_method methods[] = {
    {.name = "Start",
     .id = sonde_GatorMethod_GATOR_METHOD_START,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_TRACE,
     SONDE_REQUEST(sonde_GatorRequest),
     .reply_type = sonde_GatorStarted_fields,
     .end_type = sonde_DriverTotals_fields,
     .handle = start},
};

const struct sonde_backend gator_backend = {
    SONDE_BACKEND_HEADER,   .name = "gator",    .version = 1,
    SONDE_METHODS(methods), .init = gator_init, .probe = gator_probe,
};
