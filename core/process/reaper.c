#include "process/reaper.h"

#include "base/clock.h"
#include "base/table.h"
#include "loop/job.h"
#include "loop/loop.h"
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

struct watcher {
  reaper_handler *handler;
  void *context;
};

static struct table watchers, tracers;
static struct sonde_job *job;
static int signal_fd = -1;
static struct rusage usage;            // of the status that is being routed
static struct reaped_child reaped[16]; // the latest few
static size_t reaped_count;

const struct reaped_child *reaper_find_reaped(uint32_t pid) {
  for (size_t age = 1; age <= MIN(reaped_count, ARRAY_SIZE(reaped)); age++) {
    const struct reaped_child *child = &reaped[(reaped_count - age) % ARRAY_SIZE(reaped)];
    if (child->pid == pid)
      return child;
  }
  return NULL;
}

uint64_t reaper_child_cpu_ns(void) {
  return timeval_ns(usage.ru_utime) + timeval_ns(usage.ru_stime);
}

static bool notify(struct table *table, uint32_t pid, int status, bool is_last) {
  const struct watcher *found = table_get(table, pid);
  if (!found)
    return false;
  struct watcher watcher = *found;
  if (is_last)
    free(table_remove(table, pid));
  watcher.handler(watcher.context, pid, status);
  return true;
}

static void reaper_run(void *context UNUSED) {
  // Signals coalesce, so one stands for any number of statuses.
  struct signalfd_siginfo signal;
  while (read(signal_fd, &signal, sizeof signal) > 0)
    continue;
  int status;
  for (pid_t pid; (pid = wait4(-1, &status, __WALL | WNOHANG, &usage)) > 0;) {
    bool has_ended = WIFEXITED(status) || WIFSIGNALED(status);
    if (has_ended)
      reaped[reaped_count++ % ARRAY_SIZE(reaped)] =
          (struct reaped_child){(uint32_t)pid, reaper_child_cpu_ns(), timeval_ns(usage.ru_stime)};
    if (!notify(&tracers, (uint32_t)pid, status, has_ended) || has_ended)
      notify(&watchers, (uint32_t)pid, status, has_ended);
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

static void forget_all(struct table *table) {
  TABLE_FOR_EACH (entry, table)
    free(entry->value);
  table_free(table);
}

void reaper_deinit(void) {
  job_free(job);
  job = NULL;
  fd_close(&signal_fd);
  forget_all(&watchers);
  forget_all(&tracers);
  reaped_count = 0;
}

static int add(struct table *table, uint32_t pid, reaper_handler *handler, void *context) {
  if (table_get(table, pid))
    return -EEXIST;
  struct watcher *watcher = malloc(sizeof *watcher);
  if (!watcher || table_put(table, pid, watcher) < 0) {
    free(watcher);
    return -ENOMEM;
  }
  *watcher = (struct watcher){handler, context};
  return 0;
}

int reaper_watch(uint32_t pid, reaper_handler *handler, void *context) {
  return table_get(&tracers, pid) ? -EEXIST : add(&watchers, pid, handler, context);
}

void reaper_forget(uint32_t pid) {
  free(table_remove(&watchers, pid));
}

int reaper_trace(uint32_t tid, reaper_handler *handler, void *context) {
  return add(&tracers, tid, handler, context);
}

void reaper_untrace(uint32_t tid) {
  free(table_remove(&tracers, tid));
}
