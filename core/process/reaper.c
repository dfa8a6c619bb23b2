#include "process/reaper.h"

#include "base/table.h"
#include "loop/job.h"
#include "loop/loop.h"
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

struct watcher {
  reaper_handler *handler;
  void *context;
};

static struct table watchers;
static struct sonde_job *job;
static int signal_fd = -1;

static void reaper_run(void *context UNUSED) {
  // Signals coalesce, so one stands for any number of statuses.
  struct signalfd_siginfo signal;
  while (read(signal_fd, &signal, sizeof signal) > 0)
    continue;
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, __WALL | WNOHANG)) > 0;) {
    const struct watcher *found = table_get(&watchers, (uint64_t)pid);
    if (found) {
      struct watcher watcher = *found;
      if (WIFEXITED(status) || WIFSIGNALED(status))
        reaper_forget((uint32_t)pid);
      watcher.handler(watcher.context, (uint32_t)pid, status);
    }
    if (loop_should_yield()) {
      job_at(job, 0);
      return;
    }
  }
}

int reaper_init(void) {
  // An inherited SIG_IGN would make the kernel discard every status.
  signal(SIGCHLD, SIG_DFL);
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGCHLD);
  sigprocmask(SIG_BLOCK, &set, NULL);
  signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
  if (signal_fd < 0)
    return -errno;
  job = job_new(reaper_run, NULL);
  return job ? job_watch(job, signal_fd, POLLIN, true) : -ENOMEM;
}

void reaper_deinit(void) {
  job_free(job);
  job = NULL;
  fd_close(&signal_fd);
  TABLE_FOR_EACH (entry, &watchers)
    free(entry->value);
  table_free(&watchers);
}

int reaper_watch(uint32_t pid, reaper_handler *handler, void *context) {
  if (table_get(&watchers, pid))
    return -EEXIST;
  struct watcher *watcher = malloc(sizeof *watcher);
  if (!watcher || table_put(&watchers, pid, watcher) < 0) {
    free(watcher);
    return -ENOMEM;
  }
  *watcher = (struct watcher){handler, context};
  return 0;
}

void reaper_forget(uint32_t pid) {
  free(table_remove(&watchers, pid));
}
