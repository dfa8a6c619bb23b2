// sonde-epc: the program to name in `llvm-jitlink --oop-executor=`.
#include "base/log.h"
#include "base/text.h"
#include "bridges/llvm/bridge.h"
#include "bridges/llvm/linker.h"
#include "jit/report.h"
#include <fcntl.h>
#include <stdio.h>

static const char help[] =
    "Usage: llvm-jitlink --oop-executor=sonde-epc OBJECT.o... [--args ARGUMENT...]\n"
    "\n"
    "Lets llvm-jitlink run objects in a confined process on a sonde agent's machine.\n"
    "The linker starts this program, and talks to it on two descriptors. It opens no port.\n"
    "\n"
    "  SONDE_HOST        the agent's address (default: a private agent)\n"
    "  SONDE_TOKEN_FILE  the token for a tcp: address\n"
    "  SONDE_LLVM        " LINKER_VERSIONS " (default: the version of the linker)\n";

static bool fd_parse(const char *text, int *fd) {
  uint64_t number;
  if (!text || text_to_u64(text, INT_MAX, &number) < 0)
    return false;
  *fd = (int)number;
  // The agent's transport must not hold it open.
  return fcntl(*fd, F_SETFD, *fd > STDERR_FILENO ? FD_CLOEXEC : 0) == 0;
}

static bool fds_parse(char *argument, struct bridge *bridge) {
  return strcmp(strsep(&argument, "="), "filedescs") == 0 &&
         fd_parse(strsep(&argument, ","), &bridge->in_fd) && fd_parse(argument, &bridge->out_fd);
}

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && value[0] ? value : NULL;
}

// The linker exits as soon as the descriptors close, so all is said before that.
static int serve(struct bridge *bridge) {
  char parent[32];
  snprintf(parent, sizeof parent, "/proc/%d/exe", getppid());
  struct client *client = NULL;
  struct jit_options options = {.relays_input = bridge->in_fd != STDIN_FILENO};
  int status = EXIT_FAILURE;
  if (linker_version(parent, &bridge->version, &bridge->error) < 0 ||
      client_connect(variable("SONDE_HOST"), variable("SONDE_TOKEN_FILE"), &client,
                     &bridge->error) < 0 ||
      jit_open(client, &options, &bridge->jit, &bridge->error) < 0) {
    log_error("%s", bridge->error.message);
  } else {
    int result = bridge_serve(bridge);
    status = jit_finish(bridge->jit, result < 0 ? -1 : EXIT_SUCCESS);
    if (status < 0)
      log_error("%s", bridge->error.message);
  }
  sonde_jit_close(bridge->jit);
  bridge_free(bridge);
  client_close(client);
  return status < 0 ? EXIT_FAILURE : status;
}

int main(int argc, char **argv) {
  if (argc == 2 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0))
    return fputs(help, stdout) < 0;
  if (argc == 2 && strcmp(argv[1], "--version") == 0)
    return puts("sonde-epc " SONDE_VERSION) < 0;
  struct bridge bridge = {0};
  if (argc != 2 || !fds_parse(argv[1], &bridge)) {
    fputs(help, stderr);
    return 2;
  }
  int socket_fd;
  if (fd_parse(getenv(LINKER_HANDOVER_VARIABLE), &socket_fd))
    return linker_hand_over(socket_fd, bridge.in_fd, bridge.out_fd) < 0;
  signal(SIGPIPE, SIG_IGN);
  return serve(&bridge);
}
