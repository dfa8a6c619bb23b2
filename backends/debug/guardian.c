#include "backends/debug/guardian.h"

#include "backends/debug/cpu.h"
#include "backends/debug/debug_system.h"
#include "process/procfs.h"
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
  if (debug_trap_is_queued(tid) && debug_ptrace(PTRACE_CONT, tid, 0, 0) == 0)
    waitpid((pid_t)tid, &status, __WALL);
  int signal = status >> 16 || WSTOPSIG(status) == SIGTRAP ? 0 : WSTOPSIG(status);
  debug_ptrace(PTRACE_DETACH, tid, 0, (uintptr_t)signal);
}

static void clear_watchpoints(uint32_t pid, pid_t agent) {
  // The agent's descriptors close a moment before the kernel lets go of its tracees.
  while (getppid() == agent)
    usleep(RETRY_US);
  struct proc_ids threads;
  if (proc_ids_open(&threads, pid) == 0)
    for (uint32_t tid; (tid = proc_ids_next(&threads));)
      if (debug_thread_state(tid) != 'Z')
        thread_clear_watchpoints(tid);
}

static _Noreturn void guardian_run(const struct sites *sites, int lifeline_fd, pid_t agent) {
  setsid();
  prctl(PR_SET_NAME, GUARDIAN_NAME);
  // A service manager signals the whole group, and the guardian must be the last to go.
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, NULL);
  if (dup2(lifeline_fd, LIFELINE_FD) < 0 || dup2(sites->memory_fd, MEMORY_FD) < 0)
    _exit(EXIT_FAILURE);
  close_range(MEMORY_FD + 1, ~0U, 0);
  char nothing;
  while (read(LIFELINE_FD, &nothing, 1) < 0 && errno == EINTR)
    continue;
  site_table_restore(sites->table, MEMORY_FD);
  if (sites->table->has_watchpoints)
    clear_watchpoints(sites->pid, agent);
  _exit(EXIT_SUCCESS);
}

int guardian_start(const struct sites *sites) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) < 0)
    return -errno;
  AUTO_CLOSE int theirs = ends[0];
  AUTO_CLOSE int ours = ends[1];
  pid_t agent = getpid(), pid = fork();
  if (pid == 0)
    guardian_run(sites, theirs, agent);
  return pid < 0 ? -errno : fd_take(&ours);
}
