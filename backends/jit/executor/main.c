// sonde-executor: the process in which a JIT session's code runs. Only the agent starts it.
#include "backends/jit/executor/arch.h"
#include "backends/jit/executor/crash.h"
#include "backends/jit/executor/sandbox.h"
#include "backends/jit/executor/server.h"
#include "base/text.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

int serve_get_remote_info(const void *message UNUSED, union jit_reply *reply,
                          struct error *error UNUSED) {
  reply->info = server_info;
  return 0;
}

// The agent answers, once it has seen the exit.
int serve_terminate_session(const void *message UNUSED, union jit_reply *reply UNUSED,
                            struct error *error UNUSED) {
  exit(EXIT_SUCCESS);
}

static int executor_start(const struct executor_settings *settings, struct error *error) {
  if (strncmp(settings->version, SONDE_VERSION, sizeof settings->version) != 0)
    return ERROR(error, -EPROTO,
                 "sonde-executor is version " SONDE_VERSION ", and the agent is not; restart it");
  server_info = (sonde_JitInfo){.pointer_size = sizeof(void *),
                                .page_size = (uint32_t)getpagesize(),
                                .trampoline_size = arch_trampoline_bytes,
                                .stub_size = arch_stub_bytes,
                                .pid = (uint32_t)getpid(),
                                .has_limits = true,
                                .limits = settings->limits};
  TEXT_COPY(server_info.triple, arch_triple);
  if (settings->line_buffered)
    setvbuf(stdout, NULL, _IOLBF, 0);
  crash_catch();
  int result = sandbox_enter(settings, &server_info.landlock, error);
  server_info.uid = getuid();
  return result;
}

int main(int argc, char **argv) {
  if (argc == 2 && strcmp(argv[1], "--version") == 0)
    return puts("sonde-executor " SONDE_VERSION) < 0;
  struct {
    struct channel_header header;
    struct executor_settings settings;
  } first = {0};
  if (recv(CHANNEL_FD, &first, sizeof first, 0) <= 0) {
    fputs("sonde-executor " SONDE_VERSION " is started by sonded; see `sonde jit --help`\n",
          stderr);
    return 2;
  }
  struct error error;
  int result = executor_start(&first.settings, &error);
  server_reply(0, result, sonde_JitInfo_fields, &server_info, &error);
  if (result < 0)
    return EXIT_FAILURE;
  server_run();
}
