#include "daemon/agent_service.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "budget/cpu_budget.h"
#include "budget/memory_budget.h"
#include "daemon/connection.h"
#include "daemon/listener.h"
#include "daemon/process_list.h"
#include "daemon/runtime_query.h"
#include "helper/call.h"
#include "loop/loop.h"
#include "modules/module.h"
#include "process/procfs.h"
#include "profile/profile_stream.h"
#include "proto/agent.pb.h"
#include <errno.h>
#include <stdio.h>
#include <sys/utsname.h>

struct sonde_probe {
  const char *service;
  sonde_Diagnosis diagnosis;
};

static const struct sonde_host *host;
static const struct registry *registry;
static struct loop_stall_meter stall_meter;
static uint64_t start_ns;

void agent_service_set_registry(const struct registry *given) {
  registry = given;
}

static void get_status(struct sonde_call *call, const void *request UNUSED) {
  struct memory_budget_state memory = memory_budget_state();
  sonde_AgentStatus status = {
      .pid = (uint32_t)getpid(),
      .uid = geteuid(),
      .uptime_ns = clock_now_ns() - start_ns,
      .cpu_ns = clock_cpu_ns() + helper_calls_cpu_ns(),
      .rss_bytes = proc_own_memory_bytes("VmRSS"),
      .peak_rss_bytes = proc_own_memory_bytes("VmHWM"),
      .loop_turns = loop_turn_count(),
      .longest_stall_ns = stall_meter.longest_ns,
      .longest_wall_stall_ns = stall_meter.longest_wall_ns,
      .sessions = connection_counters()->open,
      .sessions_refused = connection_counters()->refused,
      .accept_pauses = listeners_pause_count(),
      .requests = registry->counters.requests,
      .requests_failed = registry->counters.requests_failed,
      .open_calls = registry->counters.open_calls - 1,
      .bytes_sent = connection_counters()->bytes_sent,
      .events_dropped = registry->counters.events_dropped,
      .log_lines_dropped = log_dropped_lines(),
      .captures = profile_stream_count(),
      .modules = module_count(),
      .cpu_budget_ppm = agent_cpu_budget_ppm(),
      .memory_budget_bytes = memory.budget_bytes,
      .memory_bytes = memory.used_bytes,
      .memory_evictions = memory.evictions,
      .memory_refusals = memory.refusals,
  };
  TEXT_COPY(status.reactor, loop_reactor_name());
  struct utsname system;
  if (uname(&system) == 0) {
    TEXT_COPY(status.host, system.nodename);
    TEXT_COPY(status.kernel, system.release);
    text_make_printable(status.host);
    text_make_printable(status.kernel);
  }
  host->reply(call, &status);
}

static void list_processes(struct sonde_call *call, const void *request UNUSED) {
  process_list_start(host, call);
}

void agent_service_report(struct sonde_probe *probe, const char *subject, bool works,
                          const char *detail) {
  if (probe->diagnosis.findings_count == ARRAY_SIZE(probe->diagnosis.findings))
    return;
  sonde_Finding *finding = &probe->diagnosis.findings[probe->diagnosis.findings_count++];
  TEXT_COPY(finding->service, probe->service);
  TEXT_COPY(finding->subject, subject);
  TEXT_COPY(finding->detail, detail ? detail : "");
  finding->works = works;
}

static void diagnose(struct sonde_call *call, const void *request UNUSED) {
  struct sonde_probe probe = {0};
  for (size_t i = 0; i < registry->count; i++) {
    probe.service = registry->backends[i]->name;
    if (registry->backends[i]->probe)
      registry->backends[i]->probe(&probe);
  }
  TEXT_COPY(probe.diagnosis.reactor, loop_reactor_name());
  host->reply(call, &probe.diagnosis);
}

static void find_runtime(struct sonde_call *call, const void *request) {
  runtime_query_start(host, call, ((const sonde_RuntimeQuery *)request)->pid);
}

static int agent_init(const struct sonde_host *given) {
  host = given;
  start_ns = clock_now_ns();
  loop_stall_meter_start(&stall_meter);
  return 0;
}

static void agent_deinit(void) {
  loop_stall_meter_stop(&stall_meter);
}

static const struct sonde_method methods[] = {
    {.name = "GetStatus",
     .id = sonde_AgentMethod_AGENT_GET_STATUS,
     .rights = SONDE_RIGHT_STATUS,
     .reply_type = sonde_AgentStatus_fields,
     .handle = get_status},
    {.name = "ListProcesses",
     .id = sonde_AgentMethod_AGENT_LIST_PROCESSES,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_STATUS,
     .handle = list_processes},
    {.name = "Diagnose",
     .id = sonde_AgentMethod_AGENT_DIAGNOSE,
     .rights = SONDE_RIGHT_STATUS,
     .reply_type = sonde_Diagnosis_fields,
     .handle = diagnose},
    {.name = "FindRuntime",
     .id = sonde_AgentMethod_AGENT_FIND_RUNTIME,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_RuntimeQuery),
     .reply_type = sonde_Finding_fields,
     .handle = find_runtime},
};

const struct sonde_backend agent_backend = {
    SONDE_BACKEND_HEADER,   .name = "agent",    .version = 1,
    SONDE_METHODS(methods), .init = agent_init, .deinit = agent_deinit,
};
