#include "fuzz/protocol/agent.h"

#include "base/clock.h"
#include "base/log.h"
#include "budget/memory_budget.h"
#include "daemon/backends.h"
#include "daemon/connection.h"
#include "daemon/listener.h"
#include "daemon/modules.h"
#include "fuzz/protocol/plugin.h"
#include "fuzz/protocol/rights.h"
#include "fuzz/protocol/specimen.h"
#include "helper/call.h"
#include "loop/loop.h"
#include "loop/timer.h"
#include "process/reaper.h"
#include "session/internal.h"
#include <stdio.h>
#include <string.h>

#pragma weak plugin_populate

enum {
  PATIENCE_S = 120,
  PATIENCE_TURNS = 20000,
};

extern const struct sonde_backend sonde_backend;

struct registry agent_registry;
static struct loop_timer shutdown_deadline;
static bool is_shutting_down, may_be_recording;
static size_t idle_fd_count;

bool options_backend_enabled(const struct agent_options *options UNUSED, const char *name UNUSED) {
  return true;
}

uint64_t listeners_pause_count(void) {
  return 0;
}

int modules_load(struct registry *registry, const struct sonde_host *host, const char *path UNUSED,
                 struct error *error) {
  int result = registry_add(registry, &specimen_backend, host, error);
  return result < 0 ? result : registry_add(registry, &sonde_backend, host, error);
}

// Every handler runs just after this. The peer's name holds the rights that the script gave it.
SPY(struct sonde_call *, call_new, struct sonde_session *session, const struct sonde_method *method,
    const struct frame *request) {
  const struct sonde_backend *backend = agent_registry.backends[request->service - 1];
  uint32_t rights = (uint32_t)strtoul(session->peer, NULL, 16);
  REQUIRE(!rights_lacking(backend, method, rights), "%s.%s ran with only the rights %#x",
          backend->name, method->name, rights);
  kernel.rights |= rights;
  may_be_recording |= strcmp(backend->name, "recorder") == 0;
  kernel.capture_count += strcmp(method->name, "Start") == 0;
  kernel.may_leave_traces |= strcmp(method->name, "SetLocal") == 0;
  return __real_call_new(session, method, request);
}

SPY(enum session_step, session_step, struct sonde_session *session) {
  enum session_step step = __real_session_step(session);
  REQUIRE(session->input.size <= 2 * LIMIT_FRAME_BODY_BYTES, "%zu bytes of input are queued",
          session->input.size);
  REQUIRE(session->output.size <= LIMIT_SESSION_EVENT_BYTES + 2 * LIMIT_FRAME_BODY_BYTES,
          "%zu bytes of output are queued", session->output.size);
  REQUIRE(session->call_count <= LIMIT_SESSION_CALLS &&
              session->client_call_count <= LIMIT_SESSION_CALLS,
          "a session has too many calls");
  return step;
}

void agent_start(uint8_t setup) {
  static struct agent_options options;
  options = (struct agent_options){
      .stdio = setup & SETUP_PRIVATE,
      .module_count = 1,
      .state_folder = setup & SETUP_STATE_FOLDER ? "/state" : NULL,
      .cpu_budget_ppm = setup & SETUP_CPU_BUDGET ? 10000 : 0,
      .memory_budget_bytes = setup & SETUP_MEMORY_BUDGET ? LIMIT_MEMORY_BUDGET_MIN_BYTES : 0};
  agent_state_reset();
  kernel_boot(!(setup & SETUP_UNPRIVILEGED), !(setup & SETUP_NO_COUNTERS));
  if (plugin_populate)
    plugin_populate();
  agent_registry = (struct registry){0};
  is_shutting_down = may_be_recording = false;
  log_set_level(LOG_LEVEL_DEBUG);
  log_never_block();
  struct error error = {""};
  kernel.is_booting = true;
  REQUIRE(loop_init(&error) == 0 && reaper_init() == 0 &&
              backends_register(&agent_registry, &options, &error) == 0,
          "the agent did not start: %s", error.message);
  kernel.is_booting = false;
  idle_fd_count = fd_count(kernel.agent);
}

void agent_connect(struct file *in, struct file *out, uint32_t rights, bool is_tcp) {
  if (is_shutting_down || fd_count(kernel.agent) + 2 > MAX_FDS) {
    file_unref(in == out ? NULL : out);
    file_unref(in);
    return;
  }
  char name[16];
  snprintf(name, sizeof name, "%#x", rights);
  int read_fd = fd_install(in), write_fd = in == out ? read_fd : fd_install(out);
  kernel.is_in_agent = true;
  connection_open(&(struct connection_options){read_fd, write_fd, &agent_registry, name, rights,
                                               is_tcp ? AGENT_TOKEN : NULL, is_tcp});
  kernel.is_in_agent = false;
}

bool agent_turn(void) {
  uint64_t activity = kernel.activity;
  bool had_work = loop_timers_next_ns() == 0 || ring_has_completions();
  kernel.is_in_agent = true;
  loop_turn();
  tasks_run();
  kernel.is_in_agent = false;
  return had_work || kernel.activity != activity || loop_timers_next_ns() == 0;
}

void agent_sleep(uint64_t limit_ns) {
  for (const struct task *task = kernel.tasks; task < kernel.tasks + kernel.task_count; task++)
    if (task->wake_ns && !task->is_stalled)
      limit_ns = MIN(limit_ns, task->wake_ns);
  kernel.now_ns = MAX(kernel.now_ns, MIN(loop_timers_next_ns(), limit_ns));
}

static void shutdown_overdue(struct loop_timer *timer UNUSED) {
  connections_abort();
}

void agent_shut_down(void) {
  kernel.is_in_agent = true;
  if (is_shutting_down) {
    connections_abort();
  } else {
    connections_shut_down();
    loop_timer_set_in_ms(&shutdown_deadline, LIMIT_SHUTDOWN_MS, shutdown_overdue);
  }
  kernel.is_in_agent = false;
  is_shutting_down = true;
}

static bool has_calls(void) {
  return connection_counters()->open || agent_registry.counters.open_calls;
}

static bool has_tracees(void) {
  for (const struct task *task = kernel.tasks; task < kernel.tasks + kernel.task_count; task++)
    if (task->tracer)
      return true;
  return false;
}

// A debugger may let go of a program that it launched, and its tracer then discards the output.
static bool may_be_let_go(const struct task *child) {
  for (const struct task *task = kernel.tasks; task < kernel.tasks + kernel.task_count; task++)
    if (task->parent == child && child->parent == kernel.agent && task->life == TASK_ALIVE &&
        task->execs && task->program == PROGRAM_TARGET)
      return true;
  return false;
}

// A recorder outlives its session, and so may its helpers, until the agent shuts down.
static bool has_children(void) {
  for (const struct task *task = kernel.tasks; task < kernel.tasks + kernel.task_count; task++)
    if (task->parent == kernel.agent && task->life != TASK_GONE && !may_be_let_go(task) &&
        strcmp(task->name, "sonde-store") != 0 &&
        !(may_be_recording && strcmp(task->name, "sonde-helper") == 0))
      return true;
  return false;
}

static bool has_descriptors(void) {
  size_t allowed = idle_fd_count;
  for (const struct task *task = kernel.tasks; task < kernel.tasks + kernel.task_count; task++)
    allowed += may_be_let_go(task);
  return !may_be_recording && fd_count(kernel.agent) > allowed;
}

static void run_while(bool (*is_busy)(void), const char *failure) {
  uint64_t limit_ns = kernel.now_ns + PATIENCE_S * NS_PER_S;
  for (int turn = 0; is_busy(); turn++) {
    REQUIRE(kernel.now_ns < limit_ns && turn < PATIENCE_TURNS, "%s", failure);
    if (!agent_turn() && is_busy())
      agent_sleep(limit_ns);
  }
}

void agent_stop(void) {
  run_while(has_calls, "a call is still unfinished, long after its session closed");
  run_while(has_tracees, "a tracee outlives every session");
  run_while(has_children, "a child outlives every session");
  run_while(has_descriptors, "a descriptor outlives every session");
  backends_shut_down();
  run_while(backends_are_busy, "the backends do not shut down");
  loop_timer_stop(&shutdown_deadline);
  registry_deinit(&agent_registry);
  helper_calls_deinit();
  reaper_deinit();
  loop_deinit();
  REQUIRE(loop_timers_next_ns() == UINT64_MAX, "a timer is still set");
  for (uint64_t activity = 0; activity != kernel.activity; tasks_run())
    activity = kernel.activity;
  kernel_halt();
}
