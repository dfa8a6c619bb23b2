#include "backends/gator/driver.h"

#include "base/file.h"
#include "base/text.h"
#include "process/spawn.h"
#include "stream/driver_helper.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>

// Limit: the driver's `buffer_size`. Past it: refused.
#define LIMIT_GATOR_BUFFER_BYTES (256 * MIB)

const char gator_helper_name[] = "sonde-gator";
static const char relay_name[] = "sonde-relay";

enum {
  RESPONSE_TYPE_NONE = 0,
  RESPONSE_TYPE_DATA = 3,
  DEVELOPMENT_VERSIONS_ABOVE = 1000,
};

static const char in_use[] = "; another capture has the buffer open";

struct driver {
  const sonde_GatorRequest *request;
  struct error *error;
  int root, buffer;
  int pipe;     // kept open until the relay's fate is known, so that the agent sees no end before
  bool is_ours; // we enabled it, and it has not stopped since
  pid_t relay;
  sonde_GatorStarted started;
};

bool gator_driver_is_present(const char *root) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/version", root);
  return access(path, R_OK) == 0;
}

static int driver_open(const struct driver *driver, const char *name, int flags) {
  int fd = (int)TEMP_FAILURE_RETRY(openat(driver->root, name, flags | O_CLOEXEC | O_NOCTTY));
  return fd < 0 ? -errno : fd;
}

static int driver_get(struct driver *driver, const char *name, uint64_t *value) {
  char text[32] = "";
  *value = 0;
  AUTO_CLOSE int fd = driver_open(driver, name, O_RDONLY);
  if (fd < 0 || TEMP_FAILURE_RETRY(pread(fd, text, sizeof text - 1, 0)) < 0)
    return ERROR(driver->error, -errno, "cannot read %s/%s: %m%s", driver->request->root, name,
                 errno == ENOENT ? "; is a gator driver mounted there?" : "");
  text[strcspn(text, "\n")] = 0;
  if (text_to_u64(text_trim(text), UINT64_MAX, value) < 0)
    return ERROR(driver->error, -EPROTO, "%s/%s does not hold a whole number of 0 or more",
                 driver->request->root, name);
  return 0;
}

static int driver_set(struct driver *driver, const char *name, uint64_t value) {
  char text[32];
  size_t size = (size_t)snprintf(text, sizeof text, "%" PRIu64 "\n", value);
  AUTO_CLOSE int fd = driver_open(driver, name, O_WRONLY);
  if (fd < 0 || TEMP_FAILURE_RETRY(pwrite(fd, text, size, 0)) < 0)
    return ERROR(driver->error, -errno, "cannot set %s/%s to %" PRIu64 ": %m%s",
                 driver->request->root, name, value, errno == EBUSY ? in_use : "");
  return 0;
}

static bool is_development(uint64_t version) {
  return version > DEVELOPMENT_VERSIONS_ABOVE;
}

static int version_check(struct driver *driver) {
  uint64_t version, expected = driver->request->version;
  int result = driver_get(driver, "version", &version);
  if (result < 0)
    return result;
  driver->started.version = (uint32_t)version;
  if (version == expected)
    return 0;
  if (is_development(version) || is_development(expected))
    return ERROR(driver->error, -EPROTO,
                 "development build mismatch: the gator driver has version %" PRIu64 " and %" PRIu64
                 " is expected; development builds work only with their own "
                 "tools, so build both from one source tree",
                 version, expected);
  return ERROR(driver->error, -EPROTO,
               "release mismatch: the gator driver has version %" PRIu64 " and %" PRIu64
               " is expected; load the driver of that release, or pass --driver-version %" PRIu64
               " if your tools can read its data",
               version, expected, version);
}

static int driver_inspect(struct driver *driver) {
  const char *root = driver->request->root;
  driver->root = open(root, O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (driver->root < 0)
    return ERROR(
        driver->error, -errno,
        "there is no gator driver at %s (%m); load it and mount gatorfs there, or give the "
        "agent another root in SONDE_GATOR_ROOT",
        root);
  uint64_t enable = 0, cores = 0, size = 0;
  int result;
  if ((result = version_check(driver)) < 0 || (result = driver_get(driver, "enable", &enable)) < 0)
    return result;
  if (enable)
    return ERROR(driver->error, -EBUSY,
                 "the gator driver at %s is already enabled; stop the capture that is using it",
                 root);
  if ((result = driver_get(driver, "cpu_cores", &cores)) < 0 ||
      (result = driver_get(driver, "buffer_size", &size)) < 0)
    return result;
  if (!size || size > LIMIT_GATOR_BUFFER_BYTES)
    return ERROR(driver->error, -EPROTO,
                 "%s/buffer_size is %" PRIu64 "; it must be from 1 byte to %u MiB", root, size,
                 LIMIT_GATOR_BUFFER_BYTES / MIB);
  driver->started.cpu_cores = (uint32_t)MIN(MAX(cores, 1U), UINT32_MAX);
  driver->started.buffer_bytes = size;
  return 0;
}

// The order matters to the driver: opening the buffer fixes the depth.
static int driver_enable(struct driver *driver) {
  const sonde_GatorRequest *request = driver->request;
  sonde_GatorStarted *started = &driver->started;
  int result = driver_set(driver, "backtrace_depth", request->backtrace_depth);
  if (result < 0)
    return result;
  driver->buffer = driver_open(driver, "buffer", O_RDONLY);
  if (driver->buffer < 0)
    return ERROR(driver->error, driver->buffer, "cannot open %s/buffer: %m%s", request->root,
                 errno == EBUSY   ? in_use
                 : errno == EPERM ? "; the agent needs CAP_SYS_ADMIN"
                                  : "");
  if ((result = driver_set(driver, "tick", request->tick_hz)) < 0 ||
      (result = driver_set(driver, "response_type",
                           request->is_local ? RESPONSE_TYPE_NONE : RESPONSE_TYPE_DATA)) < 0 ||
      (result = driver_set(driver, "live_rate", request->options.flush_interval_ns)) < 0 ||
      (result = driver_set(driver, "enable", 1)) < 0)
    return result;
  driver->is_ours = true;
  if ((result = driver_get(driver, "backtrace_depth", &started->backtrace_depth)) < 0 ||
      (result = driver_get(driver, "tick", &started->tick_hz)) < 0)
    return result;
  return driver_get(driver, "live_rate", &started->live_rate_ns);
}

static int driver_disable(struct driver *driver) {
  bool was_ours = driver->is_ours;
  driver->is_ours = false;
  return was_ours ? driver_set(driver, "enable", 0) : 0;
}

// Gets the pipe with its request, and then the buffer. Exits with 0 at the driver's end, or with
// the errno of a failure.
static int relay_run(const void *request, int pipe) {
  struct helper_packet packet;
  size_t size = (size_t) * (const uint64_t *)request;
  uint8_t *bytes = malloc(size);
  if (!bytes || helper_receive(HELPER_SOCKET_FD, &packet) <= 0)
    _exit(ENOMEM);
  for (int buffer = helper_fds_take(&packet.fds, 0);;) {
    ssize_t got = TEMP_FAILURE_RETRY(pread(buffer, bytes, size, 0));
    int result = got < 0 ? -errno : file_write_all(pipe, bytes, (size_t)got);
    if (got == 0 || result < 0)
      _exit(-result);
  }
}

HELPER_DEFINE(relay_name, relay_run, uint64_t)

static int relay_spawn(struct driver *driver) {
  uint32_t pid = 0;
  struct helper_launch launch = {relay_name, &driver->started.buffer_bytes, sizeof(uint64_t),
                                 driver->pipe};
  AUTO_CLOSE int socket = helper_spawn(&launch, &pid);
  driver->relay = (pid_t)pid;
  return socket < 0 ? socket : helper_send(socket, 0, NULL, 0, driver->buffer);
}

// Not before the driver is enabled: until then, a read gives 0 as it does at the end.
static int relay_start(struct driver *driver) {
  int in = -1, result = spawn_pipe(&in, &driver->pipe, false);
  if (result == 0) {
    fcntl(in, F_SETPIPE_SZ, GATOR_PIPE_BYTES); // a smaller one is only slower
    result = helper_tell(HELPER_DESCRIPTOR, &driver->started, sizeof driver->started, in);
  }
  fd_close(&in);
  if (result == 0 && (result = relay_spawn(driver)) == 0)
    result = helper_tell(HELPER_STARTED, &driver->started, sizeof driver->started, -1);
  return result < 0 ? ERROR(driver->error, result, "cannot start reading the gator driver: %s",
                            strerror(-result))
                    : 0;
}

static int relay_reap(struct driver *driver) {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(driver->relay, &status, 0));
  driver->relay = 0;
  fd_close(&driver->pipe);
  if (WIFSIGNALED(status))
    return ERROR(driver->error, -EIO, "the process that read the gator driver was killed");
  if (WEXITSTATUS(status))
    return ERROR(driver->error, -EIO, "cannot read %s/buffer: %s", driver->request->root,
                 strerror(WEXITSTATUS(status)));
  driver->is_ours = false; // whoever stopped it, a capture that runs now is another
  return 0;
}

// Returns once the agent hangs up. A read error is held back until then, so that the data from
// before it reaches the client.
static int driver_serve(struct driver *driver) {
  AUTO_CLOSE int pidfd = (int)syscall(SYS_pidfd_open, driver->relay, 0);
  if (pidfd < 0)
    return ERROR(driver->error, -errno, "cannot watch a process: %m");
  for (;;) {
    struct pollfd fds[] = {{pidfd, POLLIN}, {HELPER_SOCKET_FD, POLLIN}};
    if (TEMP_FAILURE_RETRY(poll(fds, ARRAY_SIZE(fds), -1)) < 0)
      return ERROR(driver->error, -errno, "cannot wait for the gator driver: %m");
    if (fds[0].revents)
      break;
    if (!helper_wait_for_stop())
      return 0;
    int result = driver_disable(driver);
    if (result < 0)
      return result;
    helper_tell(HELPER_STOPPED, NULL, 0, -1);
  }
  int result = relay_reap(driver);
  struct error cause = *driver->error;
  driver_disable(driver);
  *driver->error = cause;
  while (helper_wait_for_stop())
    continue;
  return result;
}

static int driver_run(const void *request, int fd UNUSED, sonde_DriverTotals *totals,
                      struct error *error) {
  struct driver driver = {request, error, -1, -1, -1};
  int result = driver_inspect(&driver);
  if (result == 0) {
    helper_name_all_threads();
    result = driver_enable(&driver);
  }
  if (result == 0 && (result = relay_start(&driver)) == 0)
    result = driver_serve(&driver);
  totals->agent_peak_rss_bytes = driver.started.buffer_bytes + GATOR_PIPE_BYTES;

  struct error later;
  driver.error = result < 0 ? &later : error;
  int disabled = driver_disable(&driver);
  if (driver.relay) {
    kill(driver.relay, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(driver.relay, NULL, 0));
  }
  fd_close(&driver.buffer);
  return result < 0 ? result : disabled;
}

DRIVER_HELPER_DEFINE(gator_helper_name, driver_run, sonde_GatorRequest)
