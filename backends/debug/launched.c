#include "backends/debug/launched.h"

#include "backends/debug/debug_system.h"
#include "backends/debug/events.h"
#include "base/clock.h"
#include "process/spawn.h"
#include <errno.h>
#include <poll.h>
#include <sys/ioctl.h>

enum {
  // How often to look for output while there is no memory to watch for it.
  UNWATCHED_POLL_MS = 10
};

struct launched {
  struct child child;
  struct watcher *watcher;
  bool is_orphan, is_released;
  int output_fd;
  struct sonde_job *job;
  char name[];
};

static bool is_any_open;

bool launched_is_open(void) {
  return is_any_open;
}

static void launched_free(struct launched *launched) {
  debug_host->job_free(launched->job);
  fd_close(&launched->output_fd);
  fd_close(&launched->child.gate_fd);
  is_any_open = false;
  free(launched);
}

static ssize_t output_relay(struct launched *launched) {
  uint8_t bytes[16 * KIB];
  ssize_t got = read(launched->output_fd, bytes, sizeof bytes);
  if (got > 0 && launched->watcher)
    events_send_output(launched->watcher, bytes, (size_t)got);
  return got < 0 ? -errno : got;
}

static void output_await(struct launched *launched) {
  if (debug_host->job_watch(launched->job, launched->output_fd, POLLIN, false) < 0)
    debug_host->job_at(launched->job, clock_now_ns() + UNWATCHED_POLL_MS * NS_PER_MS);
}

// Output is read only while the session keeps up, and so never crowds out an event.
static void output_ready(void *context) {
  struct launched *launched = context;
  const struct watcher *watcher = launched->watcher;
  if (watcher && (!watcher->has_initial_state || watcher->backlog.size))
    return;
  ssize_t got = output_relay(launched);
  if (got > 0)
    debug_host->job_at(launched->job, 0);
  else if (got == -EAGAIN)
    output_await(launched);
  else if (launched->is_orphan)
    launched_free(launched);
}

void launched_wake(struct launched *launched) {
  if (launched)
    debug_host->job_at(launched->job, 0);
}

void launched_release(struct launched *launched) {
  if (!launched || launched->is_released)
    return;
  launched->is_released = true;
  spawn_release(&launched->child);
}

int launched_exited(struct debuggee *debuggee, struct error *error) {
  struct launched *launched = debuggee->launched;
  if (!launched || !launched->watcher)
    return 0;
  int result = debuggee->awaits_exec ? spawn_exec_result(&launched->child) : 0;
  if (result < 0)
    return ERROR(error, result, "cannot run '%s' on the agent's machine: %s", launched->name,
                 strerror(-result));
  // Only what the pipe holds now: a child of the program may go on writing for good.
  int unread = 0;
  ioctl(launched->output_fd, FIONREAD, &unread);
  for (ssize_t got; unread > 0 && (got = output_relay(launched)) > 0;)
    unread -= (int)got;
  return 0;
}

void launched_abandon(const struct watcher *watcher) {
  const struct debuggee *debuggee = watcher->debuggee;
  if (debuggee->launched && debuggee->launched->watcher == watcher && debuggee->watches_leader)
    debug_kill(debuggee->pid, 0, SIGKILL);
}

void launched_forget_watcher(const struct watcher *watcher) {
  struct launched *launched = watcher->debuggee->launched;
  if (launched && launched->watcher == watcher) {
    launched->watcher = NULL;
    launched_wake(launched);
  }
}

void launched_orphan(struct launched *launched) {
  if (!launched)
    return;
  launched->is_orphan = true;
  // A child that is still held exits when its gate closes.
  fd_close(&launched->child.gate_fd);
  launched_wake(launched);
}

static int launched_spawn(struct launched *launched, const sonde_DebugLaunch_arguments_t *packed) {
  AUTO_FREE char **arguments = spawn_split_arguments(packed->bytes, packed->size);
  launched->job = debug_host->job_new(output_ready, launched);
  if (!arguments || !launched->job)
    return -ENOMEM;
  AUTO_CLOSE int theirs = -1;
  int result = spawn_pipe(&launched->output_fd, &theirs, false);
  int fds[] = {-1, theirs, theirs};
  if (result == 0)
    result = spawn_child(&(struct spawn_options){arguments, fds, ARRAY_SIZE(fds), true},
                         &launched->child);
  // The debuggee hears of its end, as its tracer.
  if (result == 0)
    reaper_forget(launched->child.pid);
  return result;
}

int launched_new(const sonde_DebugLaunch_arguments_t *packed, struct launched **made) {
  const char *name = (const char *)packed->bytes;
  size_t name_size = strlen(name) + 1;
  struct launched *launched = malloc(sizeof *launched + name_size);
  if (!launched)
    return -ENOMEM;
  *launched = (struct launched){.child.gate_fd = -1, .output_fd = -1};
  memcpy(launched->name, name, name_size);
  is_any_open = true;
  int result = launched_spawn(launched, packed);
  if (result < 0)
    launched_free(launched);
  else
    *made = launched;
  return result;
}

uint32_t launched_pid(const struct launched *launched) {
  return launched->child.pid;
}

void launched_assign(struct launched *launched, struct watcher *watcher) {
  launched->watcher = watcher;
  if (watcher)
    watcher->debuggee->launched = launched;
  else
    launched_free(launched);
}

struct watcher *launched_watcher(const struct launched *launched) {
  return launched->watcher;
}
