#include "backends/perftool/command_line.h"

#include "backends/perftool/event_list.h"
#include "base/quantity.h"
#include "proto/request_limits.h"
#include "sonde/backend.h"
#include <errno.h>

#define ARGUMENT(out, ...) (buffer_printf(out, __VA_ARGS__), buffer_append_byte(out, 0))

static const char *sampling_fault(const sonde_PerfRequest *request) {
  if (request->stat_format || request->interval_ms)
    return "an output format and an interval are only for perf stat";
  if (request->hz && request->period)
    return "give either a rate (-F) or a period (-c)";
  if (request->hz > LIMIT_SAMPLE_RATE_HZ || request->period > INT64_MAX)
    return "the rate or the period is too high";
  if ((unsigned)request->call_graph > _sonde_PerfCallGraph_MAX)
    return "this agent does not know that kind of call graph";
  if (request->stack_bytes && request->call_graph != sonde_PerfCallGraph_PERF_CALL_GRAPH_DWARF)
    return "a stack size is only for --call-graph dwarf";
  return NULL;
}

static const char *counting_fault(const sonde_PerfRequest *request) {
  if (request->hz || request->period || request->call_graph || request->stack_bytes)
    return "perf stat takes no samples, so it has no rate, period or call graph";
  if ((unsigned)request->stat_format > _sonde_PerfStatFormat_MAX)
    return "this agent does not know that output format";
  return request->interval_ms > INT32_MAX ? "the interval is too long" : NULL;
}

static const char *request_fault(const sonde_PerfRequest *request) {
  const sonde_Target *target = &request->target;
  if ((unsigned)request->tool > _sonde_PerfTool_MAX)
    return "this agent does not know that perf command";
  if (request->duration_ns > INT64_MAX)
    return "the duration is too long";
  // perf would ignore the list.
  if (target->cpus[0] && !target->all_processes && !target->cgroup[0] && !target->unit[0])
    return "perf cannot keep to some CPUs for a process or a thread; use -C with -a, --cgroup or "
           "--unit";
  return request->tool == sonde_PerfTool_PERF_TOOL_STAT ? counting_fault(request)
                                                        : sampling_fault(request);
}

int perf_request_check(const sonde_PerfRequest *request, uint32_t rights,
                       bool (*pmu_exists)(const char *name), struct error *error) {
  const char *fault = request_fault(request);
  if (fault)
    return ERROR(error, -EINVAL, "%s", fault);
  if (request->stack_bytes > LIMIT_STACK_COPY_BYTES)
    return ERROR(error, -EINVAL, "a stack copy can have at most %u bytes", LIMIT_STACK_COPY_BYTES);
  if (request->grace_ms > LIMIT_PERF_GRACE_MS)
    return ERROR(error, -EINVAL, "the grace period can be at most %u s",
                 LIMIT_PERF_GRACE_MS / 1000);
  if (request->max_bytes > LIMIT_PERF_HELD_BYTES)
    return ERROR(error, -EINVAL, "the agent collects at most %u MiB; stream anything larger",
                 LIMIT_PERF_HELD_BYTES / MIB);
  int flags = request->events[0] ? event_list_check(request->events, pmu_exists, error) : 0;
  if (flags < 0)
    return flags;
  if ((flags & EVENTS_HAVE_TRACEPOINT) && !(rights & SONDE_RIGHT_TRACE))
    return ERROR(error, -EACCES, "tracepoints need the right 'trace'");
  if ((flags & EVENTS_COPY_MEMORY) && request->tool != sonde_PerfTool_PERF_TOOL_STAT &&
      !(rights & SONDE_RIGHT_DEBUG))
    return ERROR(error, -EACCES,
                 "samples of system calls such as write can hold a program's memory, which needs "
                 "the right 'debug'; "
                 "start the agent with --allow debug, or use `sonde trace`, which leaves it out");
  if (request->call_graph == sonde_PerfCallGraph_PERF_CALL_GRAPH_DWARF &&
      !(rights & SONDE_RIGHT_DEBUG))
    return ERROR(error, -EACCES,
                 "--call-graph dwarf copies raw stack memory, which needs the right 'debug'; start "
                 "the agent with --allow debug, or use `sonde record`, which does not need it");
  return flags;
}

static void add_sampling(const sonde_PerfRequest *request, bool may_sample_kernel,
                         struct buffer *out) {
  static const char *const call_graphs[] = {NULL, "fp", "dwarf", "lbr"};
  if (request->tool == sonde_PerfTool_PERF_TOOL_MEM)
    ARGUMENT(out, "mem");
  ARGUMENT(out, "record");
  ARGUMENT(out, "--output=-");
  ARGUMENT(out, "--no-bpf-event");
  ARGUMENT(out, "--no-buildid-cache");
  // Piped data has no table of build ids, and without them a changed file would give wrong names.
  ARGUMENT(out, "--buildid-mmap");
  if (request->hz)
    ARGUMENT(out, "--freq=%u", request->hz);
  if (request->period)
    ARGUMENT(out, "--count=%llu", (unsigned long long)request->period);
  if (request->stack_bytes)
    ARGUMENT(out, "--call-graph=dwarf,%u", request->stack_bytes);
  else if (request->call_graph)
    ARGUMENT(out, "--call-graph=%s", call_graphs[request->call_graph]);
  // When perf falls back to user code it still asks for kernel frames, and recent kernels refuse.
  if (request->call_graph && !may_sample_kernel)
    ARGUMENT(out, "--user-callchains");
}

static void add_counting(const sonde_PerfRequest *request, struct buffer *out) {
  ARGUMENT(out, "stat");
  ARGUMENT(out, "--log-fd=%d", PERF_FD_OUTPUT);
  if (request->stat_format == sonde_PerfStatFormat_PERF_STAT_FORMAT_CSV)
    ARGUMENT(out, "--field-separator=,");
  if (request->stat_format == sonde_PerfStatFormat_PERF_STAT_FORMAT_JSON)
    ARGUMENT(out, "--json-output");
  if (request->interval_ms)
    ARGUMENT(out, "--interval-print=%u", request->interval_ms);
}

// perf gives a cgroup only to events that are named before it, and so not to its default ones.
static const char *events_for_cgroup(sonde_PerfTool tool) {
  return tool == sonde_PerfTool_PERF_TOOL_RECORD ? "cycles"
         : tool == sonde_PerfTool_PERF_TOOL_STAT
             ? "cpu-clock,context-switches,cpu-migrations,page-faults,cycles,instructions,branches,"
               "branch-misses"
             : "";
}

static void add_tasks(const struct target *target, struct buffer *out) {
  for (size_t i = 0; i < target->tid_count; i++)
    buffer_printf(out, "%s%u", i ? "," : "--tid=", target->tids[i]);
  for (size_t i = 0; !target->tid_count && i < target->process_count; i++)
    buffer_printf(out, "%s%u", i ? "," : "--pid=", target->processes[i].pid);
  buffer_append_byte(out, 0);
  // perf's own default differs between processes and threads.
  ARGUMENT(out, "--%sinherit", target->inherit ? "" : "no-");
}

static void add_cpus(const struct cpu_list *cpus, struct buffer *out) {
  for (unsigned cpu = 0, count = 0; cpu < LIMIT_CPUS; cpu++)
    if (cpu_list_has(cpus, cpu))
      buffer_printf(out, "%s%u", count++ ? "," : "--cpu=", cpu);
  buffer_append_byte(out, 0);
}

void perf_command_line(const sonde_PerfRequest *request, const struct target *target,
                       const char *cgroup, bool may_sample_kernel, struct buffer *out) {
  ARGUMENT(out, "perf");
  ARGUMENT(out, "--no-pager");
  if (request->tool == sonde_PerfTool_PERF_TOOL_STAT)
    add_counting(request, out);
  else
    add_sampling(request, may_sample_kernel, out);
  ARGUMENT(out, "--control=fd:%d,%d", PERF_FD_CONTROL, PERF_FD_ACKNOWLEDGE);
  const char *events = request->events;
  if (!events[0] && target->kind == TARGET_CGROUP)
    events = events_for_cgroup(request->tool);
  if (events[0])
    ARGUMENT(out, "--event=%s", events);
  if (target->kind == TARGET_TASKS) {
    add_tasks(target, out);
    return;
  }
  ARGUMENT(out, "--all-cpus");
  if (request->target.cpus[0])
    add_cpus(&target->cpus, out);
  if (target->kind == TARGET_CGROUP)
    ARGUMENT(out, "--cgroup=%s", cgroup);
}
