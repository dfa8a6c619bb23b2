#include "backends/jit/system.h"

#include "base/sibling.h"
#include "process/procfs.h"
#include "process/spawn.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>

int jit_system_find(char *path, struct error *error) {
  if (sibling_find("sonde-executor", path, error) < 0)
    return ERROR(error, -ENODEV, "%s; it belongs next to sonded, and --deploy does not copy it",
                 error->message);
  return 0;
}

static int channel_open(int *ours, int *theirs) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
    return -errno;
  *ours = ends[0];
  *theirs = ends[1];
  return fcntl(*ours, F_SETFL, O_NONBLOCK) < 0 ? -errno : 0;
}

// The executor confines itself once it runs: its user may be unable to reach the program.
int jit_system_start(struct executor *executor, reaper_handler *status_changed, void *context,
                     struct error *error) {
  char path[PATH_MAX];
  int result = jit_system_find(path, error);
  if (result < 0)
    return result;
  // The rest of the agent's environment may hold secrets.
  char *environment[2] = {NULL};
  for (char **entry = environ; *entry; entry++)
    if (strncmp(*entry, "LD_LIBRARY_PATH=", strlen("LD_LIBRARY_PATH=")) == 0)
      environment[0] = *entry;

  int theirs[EXECUTOR_FD_COUNT] = {-1, -1, -1, -1};
  for (int i = 0; result == 0 && i < EXECUTOR_FD_COUNT; i++)
    result = i == CHANNEL_FD ? channel_open(&executor->fds[i], &theirs[i])
                             : spawn_pipe(&executor->fds[i], &theirs[i], i == STDIN_FILENO);
  struct child child = {.gate_fd = -1};
  if (result == 0)
    result = spawn_child(&(struct spawn_options){.arguments = (char *[]){path, NULL},
                                                 .fds = theirs,
                                                 .fd_count = EXECUTOR_FD_COUNT,
                                                 .status_changed = status_changed,
                                                 .context = context,
                                                 .environment = environment},
                         &child);
  for (int i = 0; i < EXECUTOR_FD_COUNT; i++)
    fd_close(&theirs[i]);
  fd_close(&child.gate_fd);
  executor->pid = child.pid;
  return result < 0 ? ERROR(error, result, "cannot start an executor: %s", strerror(-result)) : 0;
}

void jit_system_close(int *fd) {
  fd_close(fd);
}

void jit_system_signal(const struct executor *executor, int signal) {
  if (!executor->pid)
    return;
  if (signal == SIGKILL)
    kill((pid_t)executor->pid, signal);
  else
    tgkill((pid_t)executor->pid, (pid_t)executor->pid, signal);
}

// Once the first thread has left, only the others show the process's memory.
static uint64_t resident_bytes_of_threads(uint32_t pid) {
  struct proc_ids threads;
  struct proc_stat stat;
  uint64_t bytes = 0;
  if (proc_ids_open(&threads, pid) < 0)
    return 0;
  for (uint32_t tid; !bytes && (tid = proc_ids_next(&threads));)
    bytes = proc_thread_stat_read(pid, tid, &stat) < 0 ? 0 : stat.rss_bytes;
  proc_ids_close(&threads);
  return bytes;
}

struct executor_usage jit_system_usage(const struct executor *executor) {
  struct proc_stat stat;
  if (proc_stat_read(executor->pid, &stat) < 0)
    return (struct executor_usage){0};
  return (struct executor_usage){stat.rss_bytes ?: resident_bytes_of_threads(executor->pid),
                                 stat.threads};
}

static ssize_t size_or_error(ssize_t result) {
  return result < 0 ? -errno : result;
}

ssize_t jit_system_read(int fd, void *out, size_t size) {
  return size_or_error(read(fd, out, size));
}

ssize_t jit_system_write(int fd, const void *data, size_t size) {
  return size_or_error(write(fd, data, size));
}

ssize_t jit_system_send(const struct executor *executor, const struct channel_header *header,
                        const void *body, size_t size) {
  struct iovec parts[] = {{(void *)header, sizeof *header}, {(void *)body, size}};
  return size_or_error(sendmsg(executor->fds[CHANNEL_FD],
                               &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL));
}

bool jit_system_has_seccomp(void) {
  return syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(uint32_t){SECCOMP_RET_TRAP}) == 0;
}

bool jit_system_has_landlock(void) {
  return syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION) > 0;
}
