#include "daemon/relay.h"

#include "base/file.h"
#include "base/log.h"
#include "proto/address.h"
#include "proto/frame.h"
#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>

static void copy(int from_fd, int to_fd) {
  static uint8_t bytes[LIMIT_FRAME_BODY_BYTES];
  for (ssize_t got; (got = TEMP_FAILURE_RETRY(read(from_fd, bytes, sizeof bytes))) > 0;)
    if (file_write_all(to_fd, bytes, (size_t)got) < 0)
      break;
}

int relay_run(const char *address) {
  struct address parsed;
  struct error error;
  if (address_parse(address, &parsed, &error) < 0 || parsed.kind != ADDRESS_UNIX) {
    log_error("--relay takes unix:PATH");
    return EXIT_FAILURE;
  }
  int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  if (fd < 0 ||
      connect(fd, (const struct sockaddr *)&parsed.unix_socket, sizeof parsed.unix_socket) < 0) {
    log_error("cannot reach the daemon on %s: %m; %s", address,
              errno == EACCES ? "log in as root, or as a member of its --group"
                              : "start it with `systemctl start sonded`");
    return EXIT_FAILURE;
  }
  // A process for each direction, so that neither can hold the other up.
  pid_t uplink = fork();
  if (uplink == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(STDOUT_FILENO);
    copy(STDIN_FILENO, fd);
    shutdown(fd, SHUT_WR);
    _exit(EXIT_SUCCESS);
  }
  if (uplink < 0) {
    log_error("cannot start the relay: %m");
    return EXIT_FAILURE;
  }
  copy(fd, STDOUT_FILENO);
  kill(uplink, SIGKILL);
  return EXIT_SUCCESS;
}
