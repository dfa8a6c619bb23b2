#include "backends/debug/eligibility.h"

#include "backends/debug/messages.h"
#include "backends/debug/watchdog.h"
#include "process/procfs.h"
#include "profile/snapshot_tracer.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

// The log may go to a socket too, but the agent never waits for that.
static bool is_socket_to(int folder UNUSED, const char *name, const void *pid) {
  int fd = (int)strtol(name, NULL, 10), listens = 0;
  struct ucred peer;
  return fd != STDOUT_FILENO && fd != STDERR_FILENO &&
         getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
         (uint32_t)peer.pid == *(const uint32_t *)pid &&
         getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) == 0 &&
         !listens;
}

static bool is_writer_of(int folder, const char *name, const void *pipe_name) {
  char link[64] = "";
  struct stat status;
  return readlinkat(folder, name, link, sizeof link - 1) > 0 && strcmp(link, pipe_name) == 0 &&
         fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 && (status.st_mode & S_IWUSR);
}

// Whether the process is at the other end of one of the agent's connections.
static bool is_transport(uint32_t pid) {
  char input[64] = "";
  return proc_any_fd((uint32_t)getpid(), is_socket_to, &pid) ||
         (readlink("/proc/self/fd/0", input, sizeof input - 1) > 0 &&
          strncmp(input, "pipe:", strlen("pipe:")) == 0 && proc_any_fd(pid, is_writer_of, input));
}

// The agent, a tracer of its own, or that tracer's watchdog.
static bool is_part_of_agent(uint32_t pid) {
  struct proc_stat stat;
  if (proc_stat_read(pid, &stat) == 0 && strcmp(stat.comm, WATCHDOG_NAME) == 0)
    pid = stat.parent_pid;
  if (proc_stat_read(pid, &stat) == 0 &&
      (strcmp(stat.comm, TRACER_NAME) == 0 || strcmp(stat.comm, SNAPSHOT_TRACER_NAME) == 0))
    pid = stat.parent_pid;
  return pid == (uint32_t)getpid();
}

int eligibility_refuse_unreadable(uint32_t pid, int result, struct error *error) {
  return proc_is_gone(result)
             ? ERROR(error, -ESRCH, "process %u has exited", pid)
             : ERROR(error, result, "cannot read /proc/%u: %s", pid, strerror(-result));
}

int eligibility_refuse_forbidden(uint32_t pid, int result, struct error *error) {
  return ERROR(error, result,
               "cannot look into process %u: %s; for another user's or a privileged process, the "
               "agent needs root or CAP_SYS_PTRACE%s",
               pid, strerror(-result),
               proc_sysctl("kernel/yama/ptrace_scope", 0) ? " (see kernel.yama.ptrace_scope)" : "");
}

int eligibility_find_process(uint32_t id, uint32_t *pid, struct error *error) {
  uint64_t group = 0;
  int result = id ? proc_status_number(id, "Tgid", false, &group) : -ESRCH;
  *pid = (uint32_t)group;
  if (proc_is_gone(result))
    return ERROR(error, -ESRCH,
                 "there is no process %u on the agent's machine; `sonde ps` lists them", id);
  return result < 0 ? eligibility_refuse_unreadable(id, result, error) : 0;
}

int eligibility_check(uint32_t pid, struct error *error) {
  if (is_part_of_agent(pid))
    return ERROR(error, -EINVAL, "process %u is the agent itself, which cannot stop itself", pid);
  if (is_transport(pid))
    return ERROR(error, -EINVAL,
                 "process %u carries a connection to this agent, which stopping it would cut", pid);
  return 0;
}
