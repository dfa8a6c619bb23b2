#include "backends/interrupter/interrupter.h"

#include "backends/interrupter/source.h"
#include "process/procfs.h"
#include "process/tracee.h"
#include "profile/capture.h"
#include "proto/interrupter.pb.h"
#include <linux/capability.h>

static const struct sonde_host *host;

static int interrupter_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

static void start(struct sonde_call *call, const void *request) {
  capture_start(host, call, &(struct capture_plan){request, {&interrupt_source}, host});
}

static void set_period(struct sonde_call *call, const void *message) {
  const sonde_InterrupterPeriod *request = message;
  struct error error;
  int result = interrupt_source_set_period(host->call_session(call), request->capture_id,
                                           request->period_ns, &error);
  if (result < 0)
    host->fail(call, result, "%s", error.message);
  else
    host->reply(call, NULL);
}

static void interrupter_probe(struct sonde_probe *probe) {
  const char *cure = "";
  long yama = proc_sysctl("kernel/yama/ptrace_scope", 0);
  if (tracee_check((uint32_t)getpid()) < 0 || yama >= 3)
    cure = "ptrace is forbidden; in a container, add CAP_SYS_PTRACE";
  else if (yama && !proc_has_capability(CAP_SYS_PTRACE))
    cure = "Yama allows it at most for a command that sonde starts; run the agent as root, or: "
           "sudo sysctl kernel.yama.ptrace_scope=0";
  host->report(probe, "profiling without perf events", !cure[0], cure);
}

static const struct sonde_method methods[] = {
    {.name = "Start",
     .id = sonde_InterrupterMethod_INTERRUPTER_START,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_PROFILE | SONDE_RIGHT_DEBUG,
     SONDE_REQUEST(sonde_ProfileRequest),
     .reply_type = sonde_ProfileStarted_fields,
     .end_type = sonde_ProfileTotals_fields,
     .handle = start},
    {.name = "SetPeriod",
     .id = sonde_InterrupterMethod_INTERRUPTER_SET_PERIOD,
     .rights = SONDE_RIGHT_PROFILE | SONDE_RIGHT_DEBUG,
     SONDE_REQUEST(sonde_InterrupterPeriod),
     .handle = set_period},
};

const struct sonde_backend interrupter_backend = {
    SONDE_BACKEND_HEADER,   .name = "interrupter",    .version = 1,
    SONDE_METHODS(methods), .init = interrupter_init, .probe = interrupter_probe,
};
