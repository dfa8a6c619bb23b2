#include "process/spawn.h"

#include "base/child.h"
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

static struct rlimit original_fd_limit;

void spawn_raise_fd_limit(void) {
  if (getrlimit(RLIMIT_NOFILE, &original_fd_limit) == 0)
    setrlimit(RLIMIT_NOFILE,
              &(struct rlimit){original_fd_limit.rlim_max, original_fd_limit.rlim_max});
}

char **spawn_split_arguments(const void *packed, size_t size) {
  char **arguments = calloc(size + 1, sizeof(char *));
  for (size_t at = 0, count = 0; arguments && at < size; at += strlen(arguments[count++]) + 1)
    arguments[count] = (char *)packed + at;
  return arguments;
}

int spawn_pipe(int *ours, int *theirs, bool we_write) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) < 0)
    return -errno;
  *ours = ends[we_write];
  *theirs = ends[!we_write];
  return fcntl(*ours, F_SETFL, O_NONBLOCK) < 0 ? -errno : 0;
}

// Leaves the named descriptors from 0 up, then the gate, and nothing else. The agent's table may be
// full, so a descriptor is copied only if it sits where another belongs.
static int child_arrange_fds(const struct spawn_options *options, int *gate_fd) {
  int count = (int)options->fd_count;
  int moved[SPAWN_MAX_FDS + 1];
  for (int i = 0; i <= count; i++) {
    int fd = i == count ? *gate_fd : options->fds[i];
    moved[i] = fd < 0 || fd > count ? fd : fcntl(fd, F_DUPFD, count + 1);
    if (fd >= 0 && moved[i] < 0)
      return -errno;
  }
  *gate_fd = moved[count];
  for (int i = 0; i <= count; i++) {
    if (moved[i] < 0)
      close(i); // which makes it the lowest free number
    if ((moved[i] < 0 ? open("/dev/null", O_RDWR) : dup3(moved[i], i, i == count ? O_CLOEXEC : 0)) <
        0)
      return -errno;
  }
  *gate_fd = count;
  return close_range((unsigned)count + 1, ~0U, 0) < 0 ? -errno : 0;
}

static _Noreturn void child_run(const struct spawn_options *options, int gate_fd, pid_t agent) {
  setsid();
  for (int number = 1; number < NSIG; number++)
    signal(number, SIG_DFL);
  child_unblock_signals();
  int result = child_arrange_fds(options, &gate_fd);
  if (original_fd_limit.rlim_max)
    setrlimit(RLIMIT_NOFILE, &original_fd_limit);

  if (result == 0 && options->prepare)
    result = options->prepare(options->context);

  // Under Yama only an ancestor may read or trace a command, and the agent's helpers are siblings.
  if (options->held)
    prctl(PR_SET_PTRACER, agent);

  // A change of user clears the death signal.
  child_follow_parent(agent, SIGKILL);
  if (options->held)
    child_await_release(gate_fd);
  if (result < 0)
    child_fail(gate_fd, result);
  child_exec(gate_fd, options->arguments, options->environment);
}

int spawn_child(const struct spawn_options *options, struct child *child) {
  assert(options->fd_count <= SPAWN_MAX_FDS);
  AUTO_CLOSE int gate_fd = -1;
  pid_t agent = getpid(), pid = child_fork(&gate_fd);
  if (pid < 0)
    return -errno;
  if (pid == 0)
    child_run(options, gate_fd, agent);

  int result = reaper_watch((uint32_t)pid, options->status_changed, options->context);
  if (result < 0) {
    kill(pid, SIGKILL);
    return result;
  }
  *child = (struct child){(uint32_t)pid, fd_take(&gate_fd)};
  return 0;
}

void spawn_release(const struct child *child) {
  child_release(child->gate_fd);
}

int spawn_exec_result(const struct child *child) {
  int result = 0;
  if (recv(child->gate_fd, &result, sizeof result, MSG_DONTWAIT | MSG_PEEK) < 0)
    return errno == EAGAIN ? -EAGAIN : -ESRCH;
  return result;
}

// Until the child has made its own session, it has no group.
void spawn_signal(const struct child *child, int signal) {
  if (kill(-(pid_t)child->pid, signal) < 0)
    kill((pid_t)child->pid, signal);
}
