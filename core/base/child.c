#include "base/child.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>

pid_t child_fork(int *gate_fd) {
  int gate[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, gate) < 0)
    return -1;
  AUTO_CLOSE int parent_end = gate[0];
  AUTO_CLOSE int child_end = gate[1];
  pid_t pid = fork();
  if (pid >= 0)
    *gate_fd = fd_take(pid ? &parent_end : &child_end);
  return pid;
}

void child_unblock_signals(void) {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
}

// The parent may have died before the signal was asked for.
void child_follow_parent(pid_t parent, int death_signal) {
  if (prctl(PR_SET_PDEATHSIG, death_signal) < 0 || getppid() != parent)
    _exit(127);
}

void child_await_release(int gate_fd) {
  char go;
  if (TEMP_FAILURE_RETRY(read(gate_fd, &go, 1)) != 1)
    _exit(127);
}

void child_exec(int gate_fd, char *const *arguments, char *const *environment) {
  execvpe(arguments[0], arguments, environment ?: environ);
  child_fail(gate_fd, -errno);
}

void child_fail(int gate_fd, int result) {
  send(gate_fd, &result, sizeof result, MSG_NOSIGNAL);
  _exit(result == -ENOENT ? 127 : 126);
}

void child_release(int gate_fd) {
  send(gate_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

int child_await_exec(int gate_fd) {
  int result = 0;
  return TEMP_FAILURE_RETRY(read(gate_fd, &result, sizeof result)) > 0 ? result : 0;
}
