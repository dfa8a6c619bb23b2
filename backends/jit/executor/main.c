// sonde-executor: the process in which a JIT session's code runs. Only the agent starts it.
#include "backends/jit/executor/arch.h"
#include "backends/jit/executor/calls.h"
#include "backends/jit/executor/crash.h"
#include "backends/jit/executor/sandbox.h"
#include "backends/jit/executor/server.h"
#include "base/text.h"
#include "sonde/backend.h"
#include <errno.h>
#include <pb_decode.h>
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

struct method {
  int (*serve)(const void *message, union jit_reply *reply, struct error *error);
  const pb_msgdesc_t *request_type, *reply_type;
  size_t request_size;
  uint16_t flags;
};

#define METHOD(title, id, function, ...)                                                           \
  [sonde_JitMethod_JIT_##id] = {.serve = serve_##function, __VA_ARGS__},
static const struct method methods[] = {JIT_METHODS(METHOD)};

// The request is on the heap, as a sample copies only so much of the stack above client code.
static void serve_request(const struct channel_packet *packet, size_t size) {
  uint32_t id = packet->header.id;
  const struct method *method = &methods[packet->header.method];
  AUTO_FREE void *request = malloc(method->request_size + 1);
  pb_istream_t stream = pb_istream_from_buffer(packet->body, size);
  union jit_reply reply = {0};
  struct error error;
  int result;
  if (!request || (method->request_type && !pb_decode(&stream, method->request_type, request)))
    result = ERROR(&error, -ENOMEM, "the executor has no memory left for a request");
  else
    result = method->serve(request, &reply, &error);
  server_reply(id, result, method->reply_type, &reply, &error);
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
  crash_catch(calls_start_in);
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
  server_run(serve_request);
}
