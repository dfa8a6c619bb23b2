#include "backends/interrupter/run.h"

#include "backends/interrupter/round.h"
#include "base/clock.h"
#include "budget/cpu_budget.h"
#include "profile/capture.h"
#include <errno.h>
#include <inttypes.h>
#include <linux/capability.h>

// Limit: ticks. Past it: refused.
#define LIMIT_INTERRUPT_RATE_HZ 10000U
// Limit: between ticks. Past it: refused.
#define LIMIT_INTERRUPT_PERIOD_MS 3600000U
// Limit: a capture's share of one CPU. Past it: ticks are left out and counted.
#define LIMIT_INTERRUPT_CPU_PERCENT 50U

enum {
  // Not a round number, so that ticks do not fall in step with a target's own timers.
  DEFAULT_HZ = 999,
  FLUSH_INTERVAL_MS = 250,
};

struct run {
  struct list link;
  const struct sonde_host *host;
  struct sonde_call *call;
  struct sonde_job *job;
  uint32_t id;
  enum {
    RUN_SEARCHING,
    RUN_SAMPLING,
    RUN_STOPPING
  } state;
  bool is_in_round;
  uint64_t duration_ns, end_ns;
  uint64_t tick_ns;  // when the next round is due; always a whole number of periods on
  uint64_t round_ns; // when the last one began
  struct cpu_budget budget;
  uint64_t charged_cpu_ns;
  struct target *target;
  struct rounds *rounds;
  struct snapshots snapshots; // the run owns what this points to
  struct error error;
};

static struct list runs = LIST_INITIALIZER(runs);

static void run_free(struct run *run) {
  list_remove(&run->link);
  run->host->job_free(run->job);
  rounds_free(run->rounds);
  target_free(run->target);
  tracker_free(run->snapshots.tracker);
  profile_stream_free(run->snapshots.stream);
  walker_unref(run->snapshots.walker);
  free(run);
}

static void run_fail(struct run *run, int failure) {
  run->host->fail(run->call, failure, "%s", run->error.message);
  run_free(run);
}

static void run_wake(void *context) {
  struct run *run = context;
  run->host->job_at(run->job, 0);
}

static void run_stop(struct run *run, const char *reason) {
  if (run->state == RUN_SAMPLING)
    profile_stream_stop(run->snapshots.stream, reason);
  run->state = RUN_STOPPING;
  run_wake(run);
}

static void run_cancelled(void *context) {
  struct run *run = context;
  if (run->state == RUN_SEARCHING)
    run_fail(run, ERROR(&run->error, -ECANCELED, "the capture was stopped before it began"));
  else
    run_stop(run, "stopped");
}

static void run_target_exited(void *context) {
  run_stop(context, "exit");
}

static int check_period(uint64_t period_ns, struct error *error) {
  if (period_ns < NS_PER_S / LIMIT_INTERRUPT_RATE_HZ ||
      period_ns > LIMIT_INTERRUPT_PERIOD_MS * NS_PER_MS)
    return ERROR(error, -EINVAL,
                 "threads can be interrupted at most %u times a second, and at least once in %u s",
                 LIMIT_INTERRUPT_RATE_HZ, LIMIT_INTERRUPT_PERIOD_MS / 1000);
  return 0;
}

// A capture is refused only if none of its processes can be sampled.
static int check_permission(const struct target *target, struct error *error) {
  uint32_t own_pid = (uint32_t)getpid(), refused = 0;
  if (tracee_check(own_pid) < 0)
    return ERROR(error, -EACCES, "ptrace is forbidden here; in a container, add CAP_SYS_PTRACE");
  if (target->kind != TARGET_TASKS)
    return proc_has_capability(CAP_SYS_PTRACE)
               ? 0
               : ERROR(error, -EACCES,
                       "interrupting a cgroup or the whole machine needs CAP_SYS_PTRACE; run as "
                       "root, with sudo or -H ssh:root@HOST");
  for (size_t i = 0; i < target->process_count; i++) {
    uint32_t pid = target->processes[i].pid;
    if (pid != own_pid && tracee_check(pid) != -EPERM)
      return 0;
    refused = pid == own_pid ? refused : pid;
  }
  if (!refused)
    return ERROR(error, -EINVAL, "the agent cannot interrupt itself; use another agent");
  return ERROR(
      error, -EACCES,
      "no permission to stop process %u, which is another user's, is privileged or is "
      "kept from us by kernel.yama.ptrace_scope; run as root, with sudo or -H ssh:root@HOST",
      refused);
}

static int run_begin(struct run *run) {
  int result = target_search(run->target, &run->error);
  if (result < 0 || (result = check_permission(run->target, &run->error)) < 0)
    return result;
  run->rounds = rounds_new(run->target, &run->snapshots);
  if (!run->rounds || target_watch(run->target, run_target_exited, run) < 0)
    return ERROR(&run->error, -ENOMEM, "the agent ran out of memory");
  uint64_t period_ns = run->snapshots.period_ns;
  sonde_ProfileStarted started = {.event = "interrupts",
                                  .hz = (uint32_t)(NS_PER_S / period_ns),
                                  .period_ns = period_ns,
                                  .weight_is_time = true,
                                  .capture_id = run->id};
  profile_stream_open(run->snapshots.stream, &started, 0);
  uint64_t now_ns = run->tick_ns = clock_now_ns();
  run->end_ns = run->duration_ns ? now_ns + MIN(run->duration_ns, UINT64_MAX - now_ns) : UINT64_MAX;
  run->state = RUN_SAMPLING;
  return 0;
}

// A sample's weight is the time that its thread ran since the last, so resting keeps the totals.
static uint64_t budgets_rest_until_ns(struct run *run, uint64_t now_ns) {
  const struct cpu_budget *agent = agent_cpu_budget_settle(0);
  uint64_t until_ns = agent ? cpu_budget_rest_until_ns(agent) : 0;
  if (!run->budget.ppm)
    return until_ns;
  // The reactor's time for the stops counts too, but not that of other work.
  uint64_t cpu_ns = clock_cpu_ns();
  cpu_budget_charge(&run->budget, MIN(cpu_ns - run->charged_cpu_ns, 3 * run->snapshots.cost_ns), 0,
                    now_ns);
  run->charged_cpu_ns = cpu_ns;
  return MAX(until_ns, cpu_budget_rest_until_ns(&run->budget));
}

// Ticks keep to their times however long a round takes. Those that are past are left out, and so
// are those that would give the capture more than its share of a CPU.
static void run_end_round(struct run *run) {
  uint64_t period_ns = run->snapshots.period_ns;
  uint64_t rested_ns = run->round_ns + run->snapshots.cost_ns * 100 / LIMIT_INTERRUPT_CPU_PERCENT;
  uint64_t now_ns = clock_now_ns(), earliest_ns = MAX(now_ns, rested_ns);
  uint64_t budgeted_ns = budgets_rest_until_ns(run, now_ns);
  if (budgeted_ns > MAX(earliest_ns, run->tick_ns + period_ns)) {
    profile_stream_slowed(run->snapshots.stream, budgeted_ns - now_ns, 0);
    earliest_ns = budgeted_ns;
  }
  uint64_t missed = earliest_ns > run->tick_ns ? (earliest_ns - run->tick_ns) / period_ns : 0;
  run->tick_ns += (missed + 1) * period_ns;
  run->snapshots.cost_ns = 0;
  profile_stream_warn(run->snapshots.stream, "ticks_missed", missed);
}

// False if there is more to do at once.
static bool run_work(struct run *run) {
  uint64_t now_ns = clock_now_ns(), start_cpu_ns = clock_cpu_ns();
  if (run->state == RUN_SAMPLING && now_ns >= run->end_ns)
    run_stop(run, "duration");
  if (!run->is_in_round && now_ns >= run->tick_ns) {
    run->is_in_round = true;
    run->round_ns = now_ns;
  }
  bool was_in_round = run->is_in_round, is_done = false;
  while (!is_done) {
    if (!snapshots_unwind_next(&run->snapshots)) {
      size_t awaited = run->snapshots.count;
      run->is_in_round = run->is_in_round && run->state == RUN_SAMPLING && rounds_step(run->rounds);
      is_done = !run->is_in_round;
      // A thread that has been asked to stop should not have to wait for the rest of the slice.
      if (run->snapshots.count > awaited)
        break;
    }
    if (run->host->should_yield())
      break;
  }
  run->snapshots.cost_ns += clock_cpu_ns() - start_cpu_ns;
  if (was_in_round && !run->is_in_round && run->state == RUN_SAMPLING)
    run_end_round(run);
  return is_done;
}

static void run_go_on(void *context) {
  struct run *run = context;
  struct profile_stream *stream = run->snapshots.stream;
  int result = run->state == RUN_SEARCHING ? run_begin(run) : 0;
  if (result < 0 && result != -EAGAIN) {
    run_fail(run, result);
    return;
  }
  if (result == -EAGAIN || !run_work(run)) {
    run_wake(run);
  } else if (run->state == RUN_SAMPLING) {
    profile_stream_flush(stream);
    uint64_t flush_ns = clock_now_ns() + FLUSH_INTERVAL_MS * NS_PER_MS;
    run->host->job_at(run->job, MIN(MIN(run->tick_ns, run->end_ns), flush_ns));
  } else if (!run->snapshots.count && profile_stream_end(stream, run->snapshots.target_cpu_ns)) {
    run_free(run);
  }
}

static int run_prepare(struct run *run, const sonde_ProfileRequest *request) {
  struct snapshots *snapshots = &run->snapshots;
  if (profile_stream_count() >= LIMIT_CAPTURES)
    return ERROR(&run->error, -EBUSY, "the agent is already running %u captures, its limit",
                 LIMIT_CAPTURES);
  if (request->event[0] || request->wall_clock || (request->hz && request->period))
    return ERROR(&run->error, -EINVAL,
                 "the interrupter samples only running threads, by time; give a rate or a period");
  *snapshots = (struct snapshots){
      tracker_new(),
      walker_ref(),
      profile_stream_new(run->host, run->call),
      run_wake,
      run,
      request->period ? request->period : NS_PER_S / (request->hz ? request->hz : DEFAULT_HZ)};
  snapshots_init(snapshots);
  run->job = run->host->job_new(run_go_on, run);
  if (!run->job || !snapshots->tracker || !snapshots->walker || !snapshots->stream)
    return ERROR(&run->error, -ENOMEM, "the agent ran out of memory");
  int result = check_period(snapshots->period_ns, &run->error);
  return result < 0 ? result : target_new(&request->target, &run->target, &run->error);
}

void run_start(const struct sonde_host *host, struct sonde_call *call,
               const sonde_ProfileRequest *request) {
  static const struct sonde_call_observer observer = {run_cancelled, run_wake};
  static uint32_t last_id;
  struct run *run = malloc(sizeof *run);
  if (!run) {
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  last_id = last_id % UINT32_MAX + 1;
  *run = (struct run){.host = host,
                      call,
                      .id = last_id,
                      .duration_ns = request->duration_ns,
                      .budget.ppm = request->cpu_budget_ppm};
  list_append(&runs, &run->link);
  int result = run_prepare(run, request);
  if (result < 0) {
    run_fail(run, result);
    return;
  }
  host->observe(call, &observer, run);
  run_wake(run);
}

static struct run *run_find(const struct sonde_host *host, struct sonde_call *call, uint32_t id) {
  LIST_FOR_EACH (link, &runs) {
    struct run *run = CONTAINER_OF(link, struct run, link);
    if (run->id == id && run->state == RUN_SAMPLING &&
        host->call_session(run->call) == host->call_session(call))
      return run;
  }
  return NULL;
}

void run_set_period(const struct sonde_host *host, struct sonde_call *call,
                    const sonde_InterrupterPeriod *request) {
  struct error error;
  struct run *run = run_find(host, call, request->capture_id);
  int result = run ? check_period(request->period_ns, &error)
                   : ERROR(&error, -ENOENT, "this session has no running capture %" PRIu32,
                           request->capture_id);
  if (result < 0) {
    host->fail(call, result, "%s", error.message);
    return;
  }
  run->snapshots.period_ns = request->period_ns;
  run->tick_ns = clock_now_ns() + (run->is_in_round ? 0 : request->period_ns);
  run_wake(run);
  host->reply(call, NULL);
}
