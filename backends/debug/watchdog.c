#include "backends/debug/watchdog.h"

#include "backends/debug/cpu.h"
#include "backends/debug/debug_system.h"
#include "backends/debug/queued_trap.h"
#include "process/procfs.h"
#include "process/reaper.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum {
  LIFELINE_FD,
  MEMORY_FD,
  RETRY_US = 100,
};

static void thread_clear_watchpoints(uint32_t tid) {
  int status;
  if (debug_seize(tid) < 0 || waitpid((pid_t)tid, &status, __WALL) < 0 || !WIFSTOPPED(status))
    return;
  cpu_watches_write(tid, (struct cpu_watch[CPU_WATCH_SLOTS]){0});
  if (trap_is_queued(tid) && debug_ptrace(PTRACE_CONT, tid, 0, 0) == 0)
    waitpid((pid_t)tid, &status, __WALL);
  int signal = status >> 16 || WSTOPSIG(status) == SIGTRAP ? 0 : WSTOPSIG(status);
  debug_ptrace(PTRACE_DETACH, tid, 0, (uintptr_t)signal);
}

static void clear_watchpoints(uint32_t pid, pid_t tracer) {
  // The tracer's descriptors close a moment before the kernel lets go of its tracees.
  while (getppid() == tracer)
    usleep(RETRY_US);
  struct proc_ids threads;
  if (proc_ids_open(&threads, pid) == 0)
    for (uint32_t tid; (tid = proc_ids_next(&threads));)
      if (debug_thread_state(tid) != 'Z')
        thread_clear_watchpoints(tid);
}

static _Noreturn void watchdog_run(uint32_t pid, const struct site_table *table, int memory_fd,
                                   int lifeline_fd, pid_t tracer) {
  setsid();
  prctl(PR_SET_NAME, WATCHDOG_NAME);
  // A service manager signals the whole group, and the watchdog must be the last to go.
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, NULL);
  if (dup2(lifeline_fd, LIFELINE_FD) < 0 || dup2(memory_fd, MEMORY_FD) < 0)
    _exit(EXIT_FAILURE);
  close_range(MEMORY_FD + 1, ~0U, 0);
  char nothing;
  while (read(LIFELINE_FD, &nothing, 1) < 0 && errno == EINTR)
    continue;
  site_table_restore(table, MEMORY_FD);
  if (table->has_watchpoints)
    clear_watchpoints(pid, tracer);
  _exit(EXIT_SUCCESS);
}

static unsigned running_count;

static void watchdog_exited(void *context UNUSED, uint32_t pid UNUSED, int status UNUSED) {
  running_count--;
}

bool watchdog_is_running(void) {
  return running_count;
}

int watchdog_start(uint32_t pid, const struct site_table *table, int memory_fd) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) < 0)
    return -errno;
  AUTO_CLOSE int theirs = ends[0];
  AUTO_CLOSE int ours = ends[1];
  pid_t tracer = getpid(), child = fork();
  if (child == 0)
    watchdog_run(pid, table, memory_fd, theirs, tracer);
  if (child < 0)
    return -errno;
  running_count += reaper_watch((uint32_t)child, watchdog_exited, NULL) == 0;
  return fd_take(&ours);
}
