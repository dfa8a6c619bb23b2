#include "backends/sampler/tracepoints.h"

#include "backends/sampler/bpf/source.h"
#include "backends/sampler/perf_system.h"
#include "base/file.h"
#include "base/text.h"
#include "ebpf/system.h"
#include "helper/call.h"
#include "profile/pipeline.h"
#include "profile/probe_hooks.h"
#include <errno.h>
#include <fcntl.h>
#include <sched.h>

// Limit: attaching to some trace events for their stacks. Past it: the trace fails.
#define LIMIT_TRACEPOINT_ATTACH_MS 20000U

// Lies after the BPF source's own structure.
struct tracepoints {
  struct sample_source *source;
  struct probe_hooks hooks;
  int64_t clock_offset_ns;
  bool has_program;
  struct helper_call call;
  int result;
  size_t count;
  int fds[pb_arraysize(sonde_ProfileRequest, tracepoints)];
};

static struct tracepoints *tracepoints_of(struct sample_source *source) {
  return (struct tracepoints *)((char *)source + bpf_source.size);
}

static int note_received(struct sample_source *source, const struct probe_note *note UNUSED,
                         struct raw_sample *raw) {
  raw->header.kind = SAMPLE_EVENT;
  raw->header.event.trace_ns =
      raw->header.time_ns - (uint64_t)tracepoints_of(source)->clock_offset_ns;
  return source_yield(source, raw);
}

static void sideband_received(struct sample_source *source UNUSED,
                              const struct sideband *sideband UNUSED) {}

static int source_init(struct sample_source *source, struct error *error) {
  const sonde_ProfileRequest *request = source->request;
  if (request->wall_clock || request->event[0] || request->source[0])
    return ERROR(error, -EINVAL, "tracepoints go with no other event, mode or source");
  struct tracepoints *tracepoints = tracepoints_of(source);
  *tracepoints = (struct tracepoints){
      source,
      {PROBE_BY_TRACEPOINT, true, .note = note_received, .sideband = sideband_received},
      proc_monotonic_offset_ns()};
  source->probe = &tracepoints->hooks;
  int result = bpf_source.init(source, error);
  source->keeps_every_sample = true;
  TEXT_COPY(source->description.event, "tracepoints");
  return result;
}

// One event runs the program for its tracepoint on every CPU, even while it is disabled. Opening
// waits for the kernel's lock on all trace events.
static int attach(struct helper_data *request, struct helper_data *answer) {
  const uint32_t *ids = (const void *)request->bytes.data;
  for (size_t i = 0; i < request->bytes.size / sizeof *ids; i++) {
    struct perf_event_attr attributes = {PERF_TYPE_TRACEPOINT, .config = ids[i], .disabled = 1};
    int fd = perf_system_open(&attributes, -1, MAX(sched_getcpu(), 0), 0);
    int result = fd < 0 ? fd : helper_fds_add(&answer->fds, fd);
    if (result < 0 || (result = bpf_system_attach(fd, request->fds.all[0])) < 0)
      return result;
  }
  return 0;
}

static void attached(struct helper_call *call, int result, struct helper_data *answer) {
  struct tracepoints *tracepoints = CONTAINER_OF(call, struct tracepoints, call);
  for (size_t i = 0; i < answer->fds.count && tracepoints->count < ARRAY_SIZE(tracepoints->fds);
       i++)
    tracepoints->fds[tracepoints->count++] = helper_fds_take(&answer->fds, i);
  tracepoints->result = result;
  source_wake(tracepoints->source);
}

static int source_open(struct sample_source *source, struct error *error) {
  struct tracepoints *tracepoints = tracepoints_of(source);
  int result = tracepoints->has_program ? 0 : bpf_source.open(source, error);
  if (result < 0)
    return result;
  tracepoints->has_program = true;
  if (helper_call_is_pending(&tracepoints->call))
    return -EINPROGRESS;
  size_t count =
      MIN(source->request->tracepoints_count - tracepoints->count, (size_t)HELPER_MAX_FDS);
  if (count && tracepoints->result == 0) {
    struct helper_request request = {attach, source->request->tracepoints + tracepoints->count,
                                     count * sizeof(uint32_t),
                                     helper_key(HELPER_KEY_KERNEL, (uintptr_t)tracepoints),
                                     .deadline_ms = LIMIT_TRACEPOINT_ATTACH_MS};
    helper_fds_add(&request.fds, fcntl(tracepoints->hooks.program_fd, F_DUPFD_CLOEXEC, 0));
    if ((tracepoints->result = helper_call_start(&tracepoints->call, &request, attached)) == 0)
      return -EINPROGRESS;
  }
  return tracepoints->result < 0
             ? ERROR(error, -EOPNOTSUPP, "the kernel gives no stacks for one of the events: %s",
                     strerror(-tracepoints->result))
             : 0;
}

static int source_stop(struct sample_source *source) {
  struct tracepoints *tracepoints = tracepoints_of(source);
  helper_call_cancel(&tracepoints->call);
  while (tracepoints->count)
    helper_close(&tracepoints->fds[--tracepoints->count]);
  return tracepoints->has_program ? bpf_source.stop(source) : 0;
}

static int source_close(struct sample_source *source) {
  tracepoints_of(source)->has_program = false;
  source_stop(source);
  return bpf_source.close(source);
}

const struct source_type *tracepoint_source(void) {
  static struct source_type type;
  type = (struct source_type){bpf_source.name, bpf_source.size + sizeof(struct tracepoints),
                              source_init,     source_open,
                              bpf_source.read, source_stop,
                              source_close,    bpf_source.set_runtime_plan};
  return &type;
}
