#include "backends/sampler/sampler.h"

#include "backends/sampler/bpf/source.h"
#include "backends/sampler/event.h"
#include "backends/sampler/perf/perf_source.h"
#include "backends/sampler/perf_system.h"
#include "backends/sampler/plugin_source.h"
#include "backends/sampler/tracepoints.h"
#include "ebpf/system.h"
#include "process/procfs.h"
#include "profile/capture.h"
#include <linux/capability.h>
#include <sched.h>

static const struct sonde_host *host;

static int sampler_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

// The best first.
static const struct source_type *const sources[] = {&bpf_source, &perf_source};

static int make_plan(const sonde_ProfileRequest *request, struct capture_plan *plan,
                     struct error *error) {
  *plan = (struct capture_plan){request};
  if (request->tracepoints_count) {
    plan->sources[0] = tracepoint_source();
    return 0;
  }
  size_t count = 0;
  for (size_t i = 0; i < ARRAY_SIZE(sources); i++)
    if (!request->source[0] || strcmp(request->source, sources[i]->name) == 0)
      plan->sources[count++] = sources[i];
  if (!count && (plan->sources[0] = plugin_source_find(request->source)))
    count++;
  return count ? 0 : ERROR(error, -ENOENT, "this agent has no source '%s'", request->source);
}

static void start(struct sonde_call *call, const void *request) {
  struct capture_plan plan;
  struct error error;
  int result = ((const sonde_ProfileRequest *)request)->tracepoints_count &&
                       !(host->session_rights(host->call_session(call)) & SONDE_RIGHT_TRACE)
                   ? ERROR(&error, -EACCES, "the stacks of kernel events need the right 'trace'")
                   : make_plan(request, &plan, &error);
  if (result < 0)
    host->fail(call, result, "%s", error.message);
  else
    capture_start(host, call, &plan);
}

static int start_in_background(const struct sonde_host *given UNUSED,
                               const sonde_ProfileRequest *request, uint64_t buffer_bytes,
                               struct profile_sink *sink, struct capture **capture,
                               struct error *error) {
  struct capture_plan plan;
  int result = make_plan(request, &plan, error);
  return result < 0 ? result : capture_start_background(&plan, buffer_bytes, sink, capture, error);
}

static void report(struct sonde_probe *probe, const char *subject, bool works, const char *cure) {
  host->report(probe, subject, works, works ? "" : cure);
}

static void sampler_probe(struct sonde_probe *probe) {
  struct event event;
  struct error error;
  bool works = event_choose(&(sonde_ProfileRequest){.event = "cycles"}, &event, &error) == 0;
  report(probe, "profiling your own processes", works, error.message);
  if (!works)
    return;
  bool may_monitor = proc_has_capability(CAP_PERFMON) || proc_has_capability(CAP_SYS_ADMIN);
  report(probe, "profiling other users' processes",
         may_monitor && proc_has_capability(CAP_SYS_PTRACE),
         "run the agent as root, or give it CAP_PERFMON, CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH");
  report(probe, "profiling a cgroup or the whole machine",
         may_monitor || proc_sysctl("kernel/perf_event_paranoid", 2) <= 0,
         "run the agent as root, or: sudo sysctl kernel.perf_event_paranoid=0");
  bool has_bpf = bpf_system_check(&error) == 0;
  if (!has_bpf)
    error_format(&error, "%s; the perf source is used, which copies 64 KiB of a stack",
                 error.message);
  report(probe, "the BPF source, for deep stacks and scripts", has_bpf, error.message);
  report(probe, "kernel frames", event.description.kernel_frames,
         "run the agent as root, or: sudo sysctl kernel.perf_event_paranoid=1");
  report(probe, "stacks of waiting threads",
         proc_sysctl("kernel/yama/ptrace_scope", 0) == 0 || proc_has_capability(CAP_SYS_PTRACE),
         "Yama allows at most those of a command that sonde starts; run the agent as root, or: "
         "sudo sysctl kernel.yama.ptrace_scope=0");
  report(probe, "hardware counters", event_check_cpu(&event, (unsigned)sched_getcpu(), &error) == 0,
         "there are none, as in most virtual machines; only -e with a hardware event needs them");
  report(probe, "all names in deleted or replaced libraries",
         proc_has_capability(CAP_CHECKPOINT_RESTORE) || proc_has_capability(CAP_SYS_ADMIN),
         "run the agent as root, or give it CAP_CHECKPOINT_RESTORE");
  report(probe, "buffers for high sample rates",
         perf_system_ring_allowance() / (size_t)sysconf(_SC_NPROCESSORS_ONLN) >= 2 * MIB,
         "samples may be lost; raise the locked-memory limit (ulimit -l) to 4096 for each CPU");
}

static const struct sonde_method methods[] = {
    {.name = "Start",
     .id = sonde_ProfileMethod_PROFILE_METHOD_START,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_ProfileRequest),
     .reply_type = sonde_ProfileStarted_fields,
     .end_type = sonde_ProfileTotals_fields,
     .handle = start},
};

const struct sonde_backend sampler_backend = {
    SONDE_BACKEND_HEADER,   .name = "sampler",    .version = 1,
    SONDE_METHODS(methods), .init = sampler_init, .probe = sampler_probe,
};

const struct profile_source sampler_source = {
    start_in_background, capture_cancel, capture_hurry, capture_charge, capture_current_hz,
};
