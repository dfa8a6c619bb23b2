#include "backends/jit/jit.h"

#include "backends/jit/methods.h"
#include "backends/jit/relay.h"
#include "backends/jit/session.h"
#include "backends/jit/settings.h"
#include <limits.h>

static int jit_init(const struct sonde_host *host) {
  jit_host = host;
  jit_service = &jit_backend;
  return 0;
}

static void jit_probe(struct sonde_probe *probe) {
  struct error error = {"this kernel has no seccomp filters; it needs CONFIG_SECCOMP_FILTER"};
  struct executor_settings settings;
  char path[PATH_MAX];
  bool works = jit_system_has_seccomp() && jit_settings_read(&settings, &error) == 0 &&
               jit_system_find(path, &error) == 0;
  jit_host->report(probe, "JIT code", works, works ? "runs in a confined process" : error.message);
  if (works && geteuid() != 0 && !jit_system_has_landlock())
    jit_host->report(probe, "JIT isolation", false,
                     "JIT code can reach this user's other processes through /proc; enable "
                     "Landlock (lsm=landlock), or run the agent as root");
}

// A handler is not told its method, so each has one of its own. The table is in order of id.
#define HANDLER(title, id, function, ...)                                                          \
  static void function(struct sonde_call *call, const void *request) {                             \
    jit_relay_request(call, &jit_backend.methods[sonde_JitMethod_JIT_##id - 1], request);          \
  }
JIT_METHODS(HANDLER)

#define METHOD(title, number, function, ...)                                                       \
  [sonde_JitMethod_JIT_##number - 1] = {.name = #title,                                            \
                                        .id = sonde_JitMethod_JIT_##number,                        \
                                        .rights = SONDE_RIGHT_EXECUTE,                             \
                                        .handle = (function),                                      \
                                        __VA_ARGS__},

static const struct sonde_method methods[] = {
    METHOD(Open, OPEN, jit_session_open, JIT_TAKES(JitOpen), JIT_GIVES(JitInfo),
           .end_type = sonde_JitEnd_fields, .flags = SONDE_METHOD_STREAM) //
    JIT_METHODS(METHOD)};

const struct sonde_backend jit_backend = {
    SONDE_BACKEND_HEADER,   .name = "jit",    .version = 1,
    SONDE_METHODS(methods), .init = jit_init, .probe = jit_probe,
};
