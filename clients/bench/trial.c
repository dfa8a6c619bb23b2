#include "bench/trial.h"

#include "base/array.h"
#include "base/clock.h"
#include "bench/bare_sample.h"
#include "bench/event_switch.h"
#include "bench/perf_run.h"
#include "bench/sonde_run.h"
#include <errno.h>
#include <inttypes.h>
#include <linux/perf_event.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>

enum {
  TURN_US = 5000,
  LEAST_TURN_PERIODS = 3, // or most turns would have no sample
  LEAST_PAIRS = 5,
  WARM_UP_TURNS = 4,
  LONGEST_RUN = 5, // in multiples of the time that was asked for
  PAIRS_A_LOOK = 16,
};

const struct bench_measure bench_slowdown = {"slowdown_percent", "slowdown", BENCH_PERCENT, 0.5};

struct worker {
  struct bench_process process;
  int clock_fd; // counts its main thread's time on a CPU; 0 for none
};

struct stage {
  const struct trial_settings *settings;
  // Events that are off still slow a context switch, so a server that switches has a twin.
  struct worker profiled, twin;
  uint64_t units;
  struct bare_sampler bare;
  struct bench_agent agent;
  struct sonde_run sonde;
  struct perf_run perf;
  struct event_switch events, other_events; // the second are on while the first are off
};

static void stage_free(struct stage *stage) {
  event_switch_free(&stage->events);
  event_switch_free(&stage->other_events);
  perf_run_free(&stage->perf);
  sonde_run_free(&stage->sonde);
  bench_agent_free(&stage->agent);
  bare_sampler_free(&stage->bare);
  if (stage->profiled.clock_fd)
    close(stage->profiled.clock_fd);
  bench_process_free(&stage->profiled.process);
  bench_process_free(&stage->twin.process);
}

void trial_free(struct trial *trial) {
  free(trial->differences);
  *trial = (struct trial){0};
}

static int answer_read(struct bench *bench, struct worker *worker, char *line, size_t capacity,
                       struct error *error) {
  size_t size = 0;
  while (!size || line[size - 1] != '\n') {
    int result = bench_wait_for_channel(bench, &worker->process, error);
    if (result < 0)
      return result;
    ssize_t got = recv(worker->process.channel_fd, line + size, capacity - 1 - size, MSG_DONTWAIT);
    if (got <= 0)
      return ERROR(error, -ECHILD, "%s gives no answer", worker->process.name);
    size += (size_t)got;
  }
  line[size] = 0;
  return 0;
}

// Some kernels leave interrupts out of a thread's CPU time, but not out of this event.
static void worker_open_clock(struct worker *worker) {
  struct perf_event_attr attributes = {.size = sizeof attributes,
                                       .type = PERF_TYPE_SOFTWARE,
                                       .config = PERF_COUNT_SW_TASK_CLOCK,
                                       .exclude_kernel = 1};
  long fd =
      syscall(SYS_perf_event_open, &attributes, worker->process.pid, -1, -1, PERF_FLAG_FD_CLOEXEC);
  worker->clock_fd = (int)MAX(fd, 0);
}

static uint64_t worker_ns(const struct worker *worker) {
  uint64_t ns;
  return worker->clock_fd && read(worker->clock_fd, &ns, sizeof ns) == sizeof ns
             ? ns
             : bench_cpu_ns(worker->process.pid);
}

// The result is the nanoseconds that the work took, or for a spinner the share of them that it
// lost.
static int worker_turn(struct bench *bench, const struct bench_server *server,
                       struct worker *worker, uint64_t units, double *result, struct error *error) {
  AUTO_BUFFER struct buffer request = {0};
  buffer_printf(&request, "%s%" PRIu64 "%s\n", server->before ? server->before : "", units,
                server->after ? server->after : "");
  uint64_t start_ns = worker_ns(worker);
  send(worker->process.channel_fd, request.data, request.size, MSG_NOSIGNAL);
  char line[128], *rest;
  int failure = answer_read(bench, worker, line, sizeof line, error);
  if (failure < 0)
    return failure;
  *result = (double)(worker_ns(worker) - start_ns);
  if (server->function == spinner_main) {
    double lost_ns = strtod(line, &rest);
    *result = lost_ns / strtod(rest, NULL);
  }
  return 0;
}

static int worker_start(struct bench *bench, const struct bench_server *server, int cpu,
                        struct worker *worker, struct error *error) {
  worker->process = (struct bench_process){.has_channel = true,
                                           .is_held = true,
                                           .function = server->function,
                                           .context = (void *)server};
  int result = bench_start(bench, &worker->process, server->arguments, error);
  if (result < 0)
    return result;
  // Its speed must not hang on where the scheduler puts it.
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET((size_t)cpu, &cpus);
  sched_setaffinity(worker->process.pid, sizeof cpus, &cpus);
  bench_release(&worker->process);
  // sqlite3 holds back its first line until it has been asked something.
  if (server->before)
    send(worker->process.channel_fd, "\n", 1, MSG_NOSIGNAL);
  char line[128];
  return answer_read(bench, worker, line, sizeof line, error);
}

static int stage_calibrate(struct bench *bench, struct stage *stage, struct error *error) {
  const struct trial_settings *settings = stage->settings;
  double turn_us = fmax(TURN_US, LEAST_TURN_PERIODS * 1e6 / settings->hz), ns = 0;
  stage->units = settings->server->function == spinner_main ? (uint64_t)turn_us : 1;
  for (int close = 0; settings->server->function != spinner_main && close < WARM_UP_TURNS;) {
    int result = worker_turn(bench, settings->server, &stage->profiled, stage->units, &ns, error);
    if (result < 0)
      return result;
    double growth = fmin(turn_us * 1e3 / fmax(ns, 1), 8);
    stage->units = (uint64_t)ceil((double)stage->units * growth);
    close += growth < 2;
  }
  // So that the planted work is a whole number of units.
  if (settings->profiler == TRIAL_PLANTED) {
    double step = 100 / settings->planted_percent;
    stage->units = (uint64_t)(fmax(round((double)stage->units / step), 1) * step);
  }
  return 0;
}

static int stage_attach_bare(struct stage *stage, struct event_switch *events,
                             struct error *error) {
  int result = bare_sampler_attach(&stage->bare, bench_last_thread(stage->profiled.process.pid),
                                   stage->settings->hz, error);
  for (size_t i = 0; result == 0 && i < stage->bare.count; i++)
    result = event_switch_add(events, stage->bare.rings[i].fd, error);
  return result;
}

static int stage_attach(struct bench *bench, struct stage *stage, struct error *error) {
  const struct trial_settings *settings = stage->settings;
  pid_t pid = stage->profiled.process.pid;
  int result =
      settings->is_beside_kernel ? stage_attach_bare(stage, &stage->other_events, error) : 0;
  if (result < 0)
    return result;
  if (settings->profiler == TRIAL_KERNEL) {
    result = stage_attach_bare(stage, &stage->events, error);
  } else if (settings->profiler == TRIAL_SONDE) {
    stage->agent.program = settings->agent;
    stage->sonde =
        (struct sonde_run){stage->agent.address, settings->hz, .source = settings->source};
    if ((result = bench_agent_start(bench, &stage->agent, NULL, error)) == 0 &&
        (result = sonde_attach(bench, &stage->sonde, pid, error)) == 0)
      result = event_switch_borrow(&stage->events, &stage->agent.process, error);
  } else if (settings->profiler == TRIAL_PERF) {
    stage->perf = (struct perf_run){settings->hz, settings->copy_bytes, settings->compresses,
                                    .is_tuned = true, .build_id_folder = "build-ids"};
    if ((result = perf_attach(bench, &stage->perf, pid, error)) == 0)
      result = event_switch_borrow(&stage->events, &stage->perf.process, error);
  }
  // So many events are those of single threads, which cost a twin nothing and are slow to switch.
  if (settings->server->thread_count &&
      (stage->events.count >=
           settings->server->thread_count * (size_t)sysconf(_SC_NPROCESSORS_ONLN) ||
       result == -EMFILE)) {
    event_switch_free(&stage->events);
    result = result == -EMFILE ? 0 : result;
  }
  return result;
}

static int stage_pair(struct bench *bench, struct stage *stage, bool is_on_first,
                      double *difference, struct error *error) {
  const struct trial_settings *settings = stage->settings;
  uint64_t planted = (uint64_t)round((double)stage->units * settings->planted_percent / 100);
  double results[2] = {0};
  for (int i = 0; i < 2; i++) {
    bool is_on = is_on_first == !i;
    event_switch_set(&stage->events, is_on);
    event_switch_set(&stage->other_events, !is_on);
    int result = worker_turn(bench, settings->server,
                             is_on || !stage->twin.process.pid ? &stage->profiled : &stage->twin,
                             stage->units + (is_on ? planted : 0), &results[is_on], error);
    if (result < 0)
      return result;
  }
  *difference = settings->server->function == spinner_main
                    ? (results[true] - results[false]) / settings->hz * 1e6
                    : bench_change_percent(results[true], results[false]);
  return 0;
}

// The rounds are pooled, so each needs only its part. A large figure can do with a wide interval.
static bool is_too_wide(const struct bench *bench, double wanted_margin, struct trial *trial) {
  if (wanted_margin <= 0 || trial->count % PAIRS_A_LOOK)
    return wanted_margin > 0;
  struct bench_interval interval = bench_interval_of(trial->differences, trial->count);
  return interval.margin / sqrt(bench->rounds) > fmax(wanted_margin, fabs(interval.estimate) / 10);
}

static int stage_measure(struct bench *bench, struct stage *stage, struct trial *trial,
                         struct error *error) {
  uint64_t start_ns = clock_now_ns(), length_ns = (uint64_t)(stage->settings->seconds * 1e9);
  // In no regular order, with which something periodic could fall in step.
  unsigned seed = (unsigned)start_ns;
  while (trial->count < LEAST_PAIRS || clock_now_ns() < start_ns + length_ns ||
         (clock_now_ns() < start_ns + LONGEST_RUN * length_ns &&
          is_too_wide(bench, stage->settings->wanted_margin, trial))) {
    if (ARRAY_RESERVE(trial->differences, trial->capacity, trial->count + 1) < 0)
      return ERROR(error, -ENOMEM, "out of memory");
    int result =
        stage_pair(bench, stage, rand_r(&seed) >> 8 & 1, &trial->differences[trial->count], error);
    if (result < 0)
      return result;
    trial->count += isfinite(trial->differences[trial->count]) != 0;
  }
  return 0;
}

int trial_run(struct bench *bench, const struct trial_settings *settings, struct trial *trial,
              struct error *error) {
  CLEANUP(stage_free) struct stage stage = {settings};
  const struct bench_server *server = settings->server;
  int cpu = MAX(sched_getcpu(), 0);
  int result = worker_start(bench, server, cpu, &stage.profiled, error);
  if (result == 0 && server->thread_count)
    result = worker_start(bench, server, cpu, &stage.twin, error);
  else if (result == 0 && server->function != spinner_main)
    worker_open_clock(&stage.profiled);
  if (result == 0)
    result = stage_calibrate(bench, &stage, error);
  if (result == 0)
    result = stage_attach(bench, &stage, error);
  uint64_t agent_ns = bench_cpu_ns(stage.agent.process.pid);
  if (result == 0)
    result = stage_measure(bench, &stage, trial, error);
  trial->agent_us = NAN;
  if (result < 0 || settings->profiler != TRIAL_SONDE)
    return result;
  agent_ns = bench_cpu_ns(stage.agent.process.pid) - agent_ns;
  struct cost cost;
  kill(stage.sonde.process.pid, SIGINT);
  if ((result = sonde_finish(bench, &stage.sonde, &cost, error)) == 0)
    trial->agent_us = cost_per_sample(&cost, agent_ns) / 1e3;
  return result;
}
