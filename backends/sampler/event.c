#include "backends/sampler/event.h"

#include "backends/sampler/perf_system.h"
#include "base/clock.h"
#include "base/quantity.h"
#include "base/text.h"
#include "process/procfs.h"
#include "proto/request_limits.h"
#include "unwind/arch.h"
#include <errno.h>
#include <linux/capability.h>
#include <sched.h>
#include <stdio.h>

enum {
  // Not a round number, so that samples do not fall in step with a target's own timers.
  DEFAULT_HZ = 999,
  ASSUMED_HZ = 4000, // for an event with a period and no known rate
  // A prime, so that a thread that goes round a few waits is sampled in each.
  SWITCHES_PER_SAMPLE = 251,
};

#define HARDWARE(name) PERF_TYPE_HARDWARE, PERF_COUNT_HW_##name
#define SOFTWARE(name) PERF_TYPE_SOFTWARE, PERF_COUNT_SW_##name
#define CACHE(cache, operation, outcome)                                                           \
  PERF_TYPE_HW_CACHE, PERF_COUNT_HW_CACHE_##cache | PERF_COUNT_HW_CACHE_OP_##operation << 8 |      \
                          PERF_COUNT_HW_CACHE_RESULT_##outcome << 16

// perf's names.
static const struct {
  const char *name, *alias;
  uint32_t type;
  uint64_t config;
} known_events[] = {
    {"cpu-clock", "", SOFTWARE(CPU_CLOCK)},
    {"task-clock", "", SOFTWARE(TASK_CLOCK)},
    {"page-faults", "faults", SOFTWARE(PAGE_FAULTS)},
    {"minor-faults", "", SOFTWARE(PAGE_FAULTS_MIN)},
    {"major-faults", "", SOFTWARE(PAGE_FAULTS_MAJ)},
    {"context-switches", "cs", SOFTWARE(CONTEXT_SWITCHES)},
    {"cpu-migrations", "migrations", SOFTWARE(CPU_MIGRATIONS)},
    {"cycles", "cpu-cycles", HARDWARE(CPU_CYCLES)},
    {"ref-cycles", "", HARDWARE(REF_CPU_CYCLES)},
    {"instructions", "", HARDWARE(INSTRUCTIONS)},
    {"cache-references", "", HARDWARE(CACHE_REFERENCES)},
    {"cache-misses", "", HARDWARE(CACHE_MISSES)},
    {"branches", "branch-instructions", HARDWARE(BRANCH_INSTRUCTIONS)},
    {"branch-misses", "", HARDWARE(BRANCH_MISSES)},
    {"stalled-cycles-frontend", "", HARDWARE(STALLED_CYCLES_FRONTEND)},
    {"stalled-cycles-backend", "", HARDWARE(STALLED_CYCLES_BACKEND)},
    {"L1-dcache-load-misses", "", CACHE(L1D, READ, MISS)},
    {"L1-icache-load-misses", "", CACHE(L1I, READ, MISS)},
    {"LLC-load-misses", "", CACHE(LL, READ, MISS)},
    {"dTLB-load-misses", "", CACHE(DTLB, READ, MISS)},
    {"iTLB-load-misses", "", CACHE(ITLB, READ, MISS)},
};

struct perf_event_attr event_dummy(void) {
  return (struct perf_event_attr){
      .type = PERF_TYPE_SOFTWARE,
      .config = PERF_COUNT_SW_DUMMY,
      .sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID,
      .read_format = PERF_FORMAT_TOTAL_TIME_RUNNING | PERF_FORMAT_LOST,
      .exclude_kernel = 1,
      .exclude_hv = 1,
      .sample_id_all = 1,
      .use_clockid = 1,
      .clockid = CLOCK_MONOTONIC,
  };
}

struct perf_event_attr event_for_switches(const struct event *event) {
  struct perf_event_attr attributes = event->attributes;
  attributes.config = PERF_COUNT_SW_CONTEXT_SWITCHES;
  attributes.sample_period = SWITCHES_PER_SAMPLE;
  attributes.sample_stack_user = SWITCH_COPY_BYTES;
  attributes.exclude_callchain_kernel = 1;
  attributes.context_switch = 0;
  return attributes;
}

void event_add_sideband(struct perf_event_attr *attributes) {
  attributes->mmap = attributes->mmap2 = 1;
  attributes->comm = attributes->comm_exec = 1;
  attributes->task = 1;
}

int event_explain(int result, const char *subject, bool is_task, struct error *error) {
  long paranoid = proc_sysctl("kernel/perf_event_paranoid", 2);
  bool is_privileged = proc_has_capability(CAP_PERFMON) || proc_has_capability(CAP_SYS_ADMIN);
  if (result == -EMFILE || result == -ENFILE)
    return ERROR(
        error, result,
        "the agent ran out of descriptors for %s, which needs some for each thread on each "
        "CPU; raise its limit (ulimit -Hn), or use -i, --cgroup or -a",
        subject);
  if (result == -ENOSYS || result == -EPERM || (result == -EACCES && is_privileged))
    return ERROR(error, -EACCES,
                 "perf events are forbidden for %s (%s); in a container, add CAP_PERFMON and "
                 "CAP_SYS_PTRACE or allow perf_event_open in its seccomp profile",
                 subject, strerror(-result));
  if (result != -EACCES)
    return ERROR(error, result, "cannot sample %s: %s", subject, strerror(-result));
  if (is_task && paranoid <= 2)
    return ERROR(error, result,
                 "no permission to sample %s; for another user's or a privileged one, run as that "
                 "user or as root, with sudo or -H ssh:root@HOST",
                 subject);
  return ERROR(error, result,
               "no permission to sample %s, as kernel.perf_event_paranoid is %ld; run as root, or "
               "allow it with: sudo sysctl kernel.perf_event_paranoid=%d",
               subject, paranoid, is_task ? 2 : 0);
}

static int event_set_kind(struct event *event, const char *name, struct error *error) {
  TEXT_COPY(event->description.event, name);
  for (size_t i = 0; i < ARRAY_SIZE(known_events); i++)
    if (strcasecmp(name, known_events[i].name) == 0 ||
        (name[0] && strcasecmp(name, known_events[i].alias) == 0)) {
      TEXT_COPY(event->description.event, known_events[i].name);
      event->attributes.type = known_events[i].type;
      event->attributes.config = known_events[i].config;
      return 0;
    }
  size_t digits = name[0] == 'r' ? strspn(name + 1, "0123456789abcdefABCDEF") : 0;
  if (digits && digits <= 16 && !name[1 + digits]) {
    event->attributes.type = PERF_TYPE_RAW;
    event->attributes.config = strtoull(name + 1, NULL, 16);
    return 0;
  }
  return ERROR(error, -EINVAL,
               "'%s' is not an event that can be sampled; try cycles, instructions, cache-misses, "
               "branch-misses, cpu-clock, page-faults, context-switches or a raw rHEX",
               name);
}

static bool event_is(const struct event *event, uint32_t type, uint64_t config) {
  return event->attributes.type == type && event->attributes.config == config;
}

// The kernel varies the period of a counter to keep a rate, but a clock can simply be given one.
static void event_set_rate(struct event *event, uint32_t hz, uint64_t period) {
  struct perf_event_attr *attributes = &event->attributes;
  sonde_ProfileStarted *description = &event->description;
  bool is_clock = event_is(event, SOFTWARE(CPU_CLOCK)) || event_is(event, SOFTWARE(TASK_CLOCK));
  description->weight_is_time = is_clock;
  if (is_clock) {
    attributes->freq = 0;
    attributes->sample_type &= ~(uint64_t)PERF_SAMPLE_PERIOD;
    attributes->sample_period = description->period_ns = period ? period : MAX(NS_PER_S / hz, 1U);
    description->hz = (uint32_t)(NS_PER_S / description->period_ns);
  } else if (period) {
    // With PERF_SAMPLE_PERIOD a software event would ignore its period, and sample every time.
    attributes->sample_period = period;
  } else {
    attributes->freq = 1;
    attributes->sample_freq = description->hz = hz;
    attributes->sample_type |= PERF_SAMPLE_PERIOD;
    if (event_is(event, HARDWARE(CPU_CYCLES)) || event_is(event, HARDWARE(REF_CPU_CYCLES)))
      description->period_ns = NS_PER_S / hz;
  }
  event->expected_hz = description->hz ? description->hz : ASSUMED_HZ;
}

static int event_try(const struct event *event, int cpu) {
  struct perf_event_attr attributes = event->attributes;
  attributes.disabled = 1;
  AUTO_CLOSE int fd = perf_system_open(&attributes, 0, cpu, 0);
  return fd < 0 ? fd : 0;
}

// Takes perf's suffixes off the name: "u" for user code only, "k" for the kernel only.
static void event_set_scope(struct event *event, char *name) {
  char *colon = strrchr(name, ':');
  if (!colon || !colon[1] || colon[1 + strspn(colon + 1, "uk")])
    return;
  event->attributes.exclude_kernel = !strchr(colon, 'k');
  event->attributes.exclude_user = !strchr(colon, 'u');
  *colon = 0;
}

static int event_settle_kernel(struct event *event, struct error *error) {
  struct perf_event_attr probe = event_dummy();
  probe.exclude_kernel = event->attributes.exclude_kernel;
  probe.disabled = 1;
  // The machine's first event of a task waits for an RCU grace period, and one of a CPU does not.
  AUTO_CLOSE int fd = perf_system_open(&probe, -1, MAX(sched_getcpu(), 0), 0);
  if (fd < 0)
    fd = perf_system_open(&probe, 0, -1, 0);
  if (fd == -EACCES && !probe.exclude_kernel) {
    bool only_in_kernel = event->attributes.exclude_user ||
                          event_is(event, SOFTWARE(CONTEXT_SWITCHES)) ||
                          event_is(event, SOFTWARE(CPU_MIGRATIONS));
    event->attributes.exclude_kernel = probe.exclude_kernel = 1;
    fd = perf_system_open(&probe, 0, -1, 0);
    if (fd >= 0 && only_in_kernel)
      return ERROR(
          error, -EACCES,
          "this event happens only in the kernel, which this user may not sample; run as root");
    TEXT_COPY(event->description.notice,
              event->description.wall_clock
                  ? "time spent running in the kernel has no stacks; sampling it needs root"
                  : "time in the kernel is left out; sampling it needs root");
  }
  // Recent kernels check the right to kernel frames even for an event that leaves the kernel out.
  event->attributes.exclude_callchain_kernel = event->attributes.exclude_kernel;
  event->description.kernel_frames = !event->attributes.exclude_kernel;
  return fd < 0 ? event_explain(fd, "any process", true, error) : 0;
}

int event_choose(const sonde_ProfileRequest *request, struct event *event, struct error *error) {
  *event = (struct event){.attributes = event_dummy()};
  struct perf_event_attr *attributes = &event->attributes;
  attributes->exclude_kernel = 0;
  attributes->sample_type |= PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER;
  attributes->sample_regs_user = arch_perf_register_mask;
  attributes->sample_stack_user = LIMIT_STACK_COPY_BYTES;

  char name[sizeof request->event];
  TEXT_COPY(name, request->event);
  event_set_scope(event, name);
  if (request->wall_clock && (request->event[0] || request->target.cpus[0]))
    return ERROR(error, -EINVAL,
                 "a wall-clock profile measures time on and off every CPU; leave out -e and -C");
  attributes->context_switch = attributes->exclude_idle = request->wall_clock;
  event->description.wall_clock = request->wall_clock;
  int result = event_set_kind(event, name[0] ? name : "cpu-clock", error);
  if (result < 0)
    return result;
  if ((request->hz && request->period) || request->period > INT64_MAX)
    return ERROR(error, -EINVAL, "give either a rate or a period below 2^63, not both");

  long max_hz = MIN(proc_sysctl("kernel/perf_event_max_sample_rate", LIMIT_SAMPLE_RATE_HZ),
                    LIMIT_SAMPLE_RATE_HZ);
  event_set_rate(event, request->hz ? request->hz : (uint32_t)MIN(DEFAULT_HZ, max_hz),
                 request->period);
  uint32_t hz = request->hz ? request->hz : event->description.hz;
  if (hz > max_hz)
    return ERROR(error, -EINVAL,
                 "%u Hz is more than this machine allows; use at most %ld "
                 "(kernel.perf_event_max_sample_rate)",
                 hz, max_hz);
  return event_settle_kernel(event, error);
}

int event_check_cpu(const struct event *event, unsigned cpu, struct error *error) {
  int result = event->attributes.type == PERF_TYPE_SOFTWARE ? 0 : event_try(event, (int)cpu);
  struct cpu_list online;
  if (result == 0 || (cpu_list_read("online", &online) == 0 && !cpu_list_has(&online, cpu)))
    return 0;
  if (result == -ENOENT || result == -EOPNOTSUPP || result == -ENODEV || result == -EINVAL)
    return ERROR(
        error, -EOPNOTSUPP,
        "CPU %u cannot sample '%s', as is usual in virtual machines; leave out -e, or use a "
        "software event such as cpu-clock or page-faults",
        cpu, event->description.event);
  return event_explain(result, "this event", true, error);
}
