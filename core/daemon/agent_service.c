#include "daemon/agent_service.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "budget/cpu_budget.h"
#include "budget/memory_budget.h"
#include "daemon/connection.h"
#include "daemon/listener.h"
#include "loop/loop.h"
#include "modules/module.h"
#include "process/cgroup.h"
#include "process/procfs.h"
#include "profile/profile_stream.h"
#include "proto/agent.pb.h"
#include "proto/record.h"
#include "stream/pump.h"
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
      .cpu_ns = clock_cpu_ns(),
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

static int process_describe(uint32_t pid, struct buffer *out) {
  struct proc_stat stat;
  uint64_t uid;
  int result = proc_stat_read(pid, &stat);
  if (result < 0 || (result = proc_status_number(pid, "Uid", false, &uid)) < 0)
    return result;
  sonde_Process process = {.pid = pid,
                           .parent_pid = stat.parent_pid,
                           .uid = (uint32_t)uid,
                           .state = {stat.state},
                           .threads = stat.threads,
                           .cpu_ns = stat.cpu_ns,
                           .rss_bytes = stat.rss_bytes,
                           .children_cpu_ns = stat.children_cpu_ns,
                           .age_ns = MAX(clock_read_ns(CLOCK_BOOTTIME), stat.start_boot_ns + 1) -
                                     stat.start_boot_ns};
  struct cgroup_name *cgroup = NULL;
  cgroup_name_read(pid, &cgroup);
  TEXT_COPY(process.cgroup, cgroup_name_text(cgroup));
  cgroup_name_unref(cgroup);
  text_make_printable(process.cgroup);
  TEXT_COPY(process.comm, stat.comm);
  // Reading a command line waits for the process's memory lock, which a process that is stuck in
  // the kernel may hold for good.
  ssize_t length = stat.state == 'D' ? 0
                                     : file_read_text(process.command, sizeof process.command,
                                                      "/proc/%u/cmdline", pid);
  if (error_is_shortage((int)length))
    return (int)length;
  for (ssize_t i = 0; i < length; i++)
    if (!process.command[i])
      process.command[i] = ' ';
  TEXT_COPY(process.command, text_trim(process.command));
  text_make_printable(process.comm);
  text_make_printable(process.command);
  record_append_message(out, sonde_ProcessRecord_PROCESS_RECORD_PROCESS, sonde_Process_fields,
                        &process);
  return 0;
}

static int processes_produce(void *context, struct buffer *out, struct error *error) {
  uint32_t pid = proc_ids_next(context);
  // Any other failure is of a process that has gone, or is hidden from the agent.
  int result = pid ? process_describe(pid, out) : 0;
  if (error_is_shortage(result))
    return ERROR(error, result, "cannot list processes: %s", strerror(-result));
  return pid ? PUMP_MORE : PUMP_DONE;
}

static void processes_free(void *context) {
  proc_ids_close(context);
  free(context);
}

static void list_processes(struct sonde_call *call, const void *request UNUSED) {
  struct proc_ids *ids = malloc(sizeof *ids);
  int result = ids ? proc_ids_open(ids, 0) : -ENOMEM;
  if (result < 0) {
    free(ids);
    host->fail(call, result, "cannot list processes: %s", strerror(-result));
    return;
  }
  pump_start(host, call, processes_produce, processes_free, ids);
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
};

const struct sonde_backend agent_backend = {
    SONDE_BACKEND_HEADER,   .name = "agent",    .version = 1,
    SONDE_METHODS(methods), .init = agent_init, .deinit = agent_deinit,
};
