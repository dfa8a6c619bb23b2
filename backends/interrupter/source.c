#include "backends/interrupter/source.h"

#include "backends/interrupter/round.h"
#include "base/clock.h"
#include "loop/loop.h"
#include "process/tracee.h"
#include "profile/pipeline.h"
#include <inttypes.h>
#include <linux/capability.h>

// Limit: ticks. Past it: refused.
#define LIMIT_INTERRUPT_RATE_HZ 10000U
// Limit: between ticks. Past it: refused.
#define LIMIT_INTERRUPT_PERIOD_MS 3600000U
// Limit: a capture's share of one CPU. Past it: ticks are left out and counted.
#define LIMIT_INTERRUPT_CPU_PERCENT 50U
// Limit: the wait for the last samples at a capture's end. Past it: they are marked, or counted as
// `stop_timed_out`.
#define LIMIT_INTERRUPT_DRAIN_MS 500U

enum {
  // Not a round number, so that ticks do not fall in step with a target's own timers.
  DEFAULT_HZ = 999
};

struct interrupts {
  struct sample_source source;
  struct list link; // while it is sampling
  const struct sonde_session *session;
  struct samples samples;
  struct rounds *rounds;
  bool is_in_round;
  uint64_t tick_ns;  // when the next round is due; always a whole number of periods on
  uint64_t round_ns; // when the last one began
  uint64_t cost_ns,
      paid_ns;         // our own CPU time, and how much of it and the tracers' has been rested
  uint64_t drained_ns; // once it has stopped: when to wait no longer
};

static struct list sampling = LIST_INITIALIZER(sampling);

static struct interrupts *interrupts_of(struct sample_source *source) {
  return CONTAINER_OF(source, struct interrupts, source);
}

static int check_period(uint64_t period_ns, struct error *error) {
  if (period_ns < NS_PER_S / LIMIT_INTERRUPT_RATE_HZ ||
      period_ns > LIMIT_INTERRUPT_PERIOD_MS * NS_PER_MS)
    return ERROR(error, -EINVAL,
                 "threads can be interrupted at most %u times a second, and at least once in %u s",
                 LIMIT_INTERRUPT_RATE_HZ, LIMIT_INTERRUPT_PERIOD_MS / 1000);
  return 0;
}

static int interrupts_init(struct sample_source *source, struct error *error) {
  static uint32_t last_id;
  const sonde_ProfileRequest *request = source->request;
  const struct sonde_host *host = source->options;
  if (request->event[0] || request->wall_clock || (request->hz && request->period))
    return ERROR(error, -EINVAL,
                 "the interrupter samples only running threads, by time; give a rate or a period");
  uint64_t period_ns =
      request->period ? request->period : NS_PER_S / (request->hz ? request->hz : DEFAULT_HZ);
  int result = check_period(period_ns, error);
  if (result < 0)
    return result;
  last_id = last_id % UINT32_MAX + 1;
  source->description = (sonde_ProfileStarted){.event = "interrupts",
                                               .hz = (uint32_t)(NS_PER_S / period_ns),
                                               .period_ns = period_ns,
                                               .weight_is_time = true,
                                               .capture_id = last_id};
  source->keeps_every_sample = true;
  interrupts_of(source)->session = host->call_session(source->call);
  interrupts_of(source)->samples.period_ns = period_ns;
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

static int interrupts_open(struct sample_source *source, struct error *error) {
  struct interrupts *interrupts = interrupts_of(source);
  snapshots_init(&interrupts->samples.snapshots, source);
  int result = check_permission(source->target, error);
  if (result < 0)
    return result;
  if (!(interrupts->rounds = rounds_new(source, &interrupts->samples)))
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  list_append(&sampling, &interrupts->link);
  return 0;
}

// Ticks keep to their times however long a round takes. Those that are past are left out, and so
// are those that would give the capture more than its share of a CPU. A sample's weight is the time
// that its thread ran since the last, so the totals stay right.
static void round_end(struct interrupts *interrupts) {
  uint64_t period_ns = interrupts->samples.period_ns;
  uint64_t cost_ns = interrupts->cost_ns + interrupts->samples.snapshots.cost_ns;
  uint64_t rested_ns =
      interrupts->round_ns + (cost_ns - interrupts->paid_ns) * 100 / LIMIT_INTERRUPT_CPU_PERCENT;
  uint64_t earliest_ns = MAX(clock_now_ns(), rested_ns), tick_ns = interrupts->tick_ns;
  uint64_t missed = earliest_ns > tick_ns ? (earliest_ns - tick_ns) / period_ns : 0;
  interrupts->tick_ns += (missed + 1) * period_ns;
  interrupts->paid_ns = cost_ns;
  interrupts->is_in_round = false;
  source_warn(&interrupts->source, "ticks_missed", missed);
}

static int round_go_on(struct interrupts *interrupts, uint64_t now_ns) {
  if (!interrupts->tick_ns)
    interrupts->tick_ns = now_ns;
  if (!interrupts->is_in_round && now_ns < interrupts->tick_ns)
    return 0;
  if (!interrupts->is_in_round)
    interrupts->round_ns = now_ns;
  interrupts->is_in_round = true;
  while (rounds_step(interrupts->rounds))
    if (loop_should_yield())
      return -EAGAIN;
  round_end(interrupts);
  return 0;
}

static int drain(struct interrupts *interrupts, uint64_t now_ns) {
  bool is_overdue = now_ns >= interrupts->drained_ns;
  if (is_overdue)
    snapshots_expire(&interrupts->samples.snapshots, 0);
  if (samples_emit(&interrupts->samples, is_overdue ? UINT64_MAX : 0) == -EAGAIN)
    return -EAGAIN;
  if (!interrupts->samples.snapshots.count)
    return 0;
  job_at(interrupts->source.job, interrupts->drained_ns);
  return -EINPROGRESS;
}

static int interrupts_read(struct sample_source *source) {
  struct interrupts *interrupts = interrupts_of(source);
  uint64_t now_ns = clock_now_ns(), start_cpu_ns = clock_cpu_ns();
  if (interrupts->drained_ns)
    return drain(interrupts, now_ns);
  int result = samples_emit(&interrupts->samples, now_ns - LIMIT_HELPER_DEADLINE_MS * NS_PER_MS);
  if (result != -EAGAIN)
    result = round_go_on(interrupts, now_ns);
  interrupts->cost_ns += clock_cpu_ns() - start_cpu_ns;
  source->complete_ns = now_ns;
  source->next_read_ns = interrupts->tick_ns;
  return result;
}

static int interrupts_stop(struct sample_source *source) {
  list_remove(&interrupts_of(source)->link);
  interrupts_of(source)->drained_ns = clock_now_ns() + LIMIT_INTERRUPT_DRAIN_MS * NS_PER_MS;
  return 0;
}

static int interrupts_close(struct sample_source *source) {
  struct interrupts *interrupts = interrupts_of(source);
  list_remove(&interrupts->link);
  rounds_free(interrupts->rounds);
  snapshots_close(&interrupts->samples.snapshots);
  helper_waiter_stop(&interrupts->samples.waiter);
  source->target_cpu_ns = interrupts->samples.target_cpu_ns;
  return 0;
}

const struct source_type interrupt_source = {
    "ptrace",        sizeof(struct interrupts), interrupts_init, interrupts_open,
    interrupts_read, interrupts_stop,           interrupts_close};

int interrupt_source_set_period(const struct sonde_session *session, uint32_t capture_id,
                                uint64_t period_ns, struct error *error) {
  LIST_FOR_EACH (link, &sampling) {
    struct interrupts *interrupts = CONTAINER_OF(link, struct interrupts, link);
    if (interrupts->source.description.capture_id != capture_id || interrupts->session != session)
      continue;
    int result = check_period(period_ns, error);
    if (result < 0)
      return result;
    interrupts->samples.period_ns = period_ns;
    interrupts->tick_ns = clock_now_ns() + (interrupts->is_in_round ? 0 : period_ns);
    source_wake(&interrupts->source);
    return 0;
  }
  return ERROR(error, -ENOENT, "this session has no running capture %" PRIu32, capture_id);
}
