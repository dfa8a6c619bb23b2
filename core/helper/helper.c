#include "helper/helper.h"

#include "base/hash.h"
#include "process/confine.h"
#include "process/procfs.h"
#include "process/spawn.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

static const char own_program[] = "/proc/self/exe";

static void exit_ignore(void *context UNUSED, uint32_t pid UNUSED, int status UNUSED) {}

int helper_spawn(const struct helper_launch *launch, uint32_t *pid) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
    return -errno;
  AUTO_CLOSE int ours = ends[0];
  AUTO_CLOSE int theirs = ends[1];
  if (fcntl(ours, F_SETFL, O_NONBLOCK) < 0)
    return -errno;
  const char *arguments[] = {own_program, launch->name, NULL};
  const int fds[] = {-1, -1, -1, [HELPER_SOCKET_FD] = theirs};
  struct spawn_options options = {(char *const *)arguments, fds, ARRAY_SIZE(fds),
                                  .status_changed = launch->exited ? launch->exited : exit_ignore,
                                  .context = launch->context};
  struct child child = {0, -1};
  int result = helper_send(ours, 0, launch->request, launch->request_size, launch->fd);
  if (result < 0 || (result = spawn_child(&options, &child)) < 0)
    return result;
  fd_close(&child.gate_fd);
  if (pid)
    *pid = child.pid;
  return fd_take(&ours);
}

void helper_outlive_agent(void) {
  prctl(PR_SET_PDEATHSIG, 0);
}

int helper_confine(void) {
  static const int numbers[] = {SYS_socket, SYS_connect,  SYS_bind,
                                SYS_listen, SYS_accept,   SYS_accept4,
                                SYS_execve, SYS_execveat, SYS_io_uring_setup};
  return confine_refuse(&(struct confine_calls)CONFINE_CALLS(numbers));
}

void helper_enter(const char *name, helper_main *run, size_t request_size, char **argv) {
  struct helper_packet request;
  if (!argv || !argv[0] || strcmp(argv[0], own_program) != 0 || !argv[1] ||
      strcmp(argv[1], name) != 0)
    return;
  prctl(PR_SET_NAME, name);
  // The agent still needs its helpers while it shuts down.
  signal(SIGTERM, SIG_IGN);
  signal(SIGINT, SIG_IGN);
  signal(SIGPIPE, SIG_IGN);
  hash_secret_choose();
  proc_allow_waits();
  spawn_raise_fd_limit();
  if (helper_receive(HELPER_SOCKET_FD, &request) <= 0 || request.size != request_size)
    _exit(EXIT_FAILURE);
  _exit(run(request.bytes, helper_fds_take(&request.fds, 0)) < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
}
