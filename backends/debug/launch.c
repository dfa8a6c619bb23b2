#include "backends/debug/launch.h"

#include "backends/debug/attach.h"
#include "backends/debug/debug_system.h"
#include "base/clock.h"
#include "base/log.h"
#include "process/spawn.h"
#include <errno.h>
#include <poll.h>
#include <sys/ioctl.h>

enum {
  // How often to look for output while there is no memory to watch for it.
  UNWATCHED_POLL_MS = 10
};

struct launched {
  struct list link;
  struct child child;
  struct watcher *watcher;
  bool is_orphan, is_released;
  int output_fd;
  struct sonde_job *job;
  char name[];
};

static struct list all = LIST_INITIALIZER(all);

static void launched_free(struct launched *launched) {
  debug_host->job_free(launched->job);
  fd_close(&launched->output_fd);
  fd_close(&launched->child.gate_fd);
  list_remove(&launched->link);
  free(launched);
}

void launched_free_all(void) {
  for (EACH(struct launched, launched, &all))
    launched_free(launched);
}

static ssize_t output_relay(struct launched *launched) {
  uint8_t bytes[16 * KIB];
  ssize_t got = read(launched->output_fd, bytes, sizeof bytes);
  if (got > 0 && launched->watcher)
    watcher_tell_output(launched->watcher, bytes, (size_t)got);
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
  if (watcher && (!watcher->is_welcomed || watcher->backlog.size))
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

void launched_exited(struct debuggee *debuggee) {
  struct launched *launched = debuggee->launched;
  if (!launched || !launched->watcher)
    return;
  int result = debuggee->awaits_exec ? spawn_exec_result(&launched->child) : 0;
  if (result < 0) {
    struct error error;
    error_format(&error, "cannot run '%s' on the agent's machine: %s", launched->name,
                 strerror(-result));
    watcher_fail(launched->watcher, result, &error);
    return;
  }
  // Only what the pipe holds now: a child of the program may go on writing for good.
  int unread = 0;
  ioctl(launched->output_fd, FIONREAD, &unread);
  for (ssize_t got; unread > 0 && (got = output_relay(launched)) > 0;)
    unread -= (int)got;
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

void launch_handle(struct sonde_call *call, const void *message) {
  const sonde_DebugLaunch *request = message;
  const sonde_DebugLaunch_arguments_t *packed = &request->arguments;
  const char *name = (const char *)packed->bytes;
  if (!packed->size || !name[0] || name[packed->size - 1]) {
    debug_host->fail(call, -EINVAL, "a command needs a name, and a NUL after each argument");
    return;
  }
  size_t name_size = strlen(name) + 1;
  struct launched *launched = malloc(sizeof *launched + name_size);
  if (!launched) {
    debug_host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *launched = (struct launched){.child.gate_fd = -1, .output_fd = -1};
  memcpy(launched->name, name, name_size);
  list_append(&all, &launched->link);
  int result = launched_spawn(launched, packed);
  if (result < 0) {
    debug_host->fail(call, result, "cannot start a process: %s", strerror(-result));
  } else {
    log_line(LOG_LEVEL_AUDIT, "process %u will run %s", launched->child.pid, name);
    sonde_DebugAttach options = request->options;
    options.pid = launched->child.pid;
    options.at_exec = true;
    launched->watcher = attach_begin(call, &options);
  }
  if (launched->watcher)
    launched->watcher->debuggee->launched = launched;
  else
    launched_free(launched);
}
