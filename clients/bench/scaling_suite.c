// Each kind of load at one size and at ten times that size.
#include "bench/scaling.h"

#include "bench/programs.h"
#include "bench/sonde_run.h"

#include "base/file.h"
#include "lib/client.h"
#include <errno.h>
#include <stdio.h>

enum {
  FACTOR = 10,
  HZ = 999,
  THREADS = 300,
  MODULES = 30,
  SESSIONS = 50,
  REQUESTS_PER_SESSION = 100,
  CAPTURES_RATIO = 3,
  CAPTURES_LOAD = 3,
};

static const struct bench_measure small_cpu = {"cpu_ms", "CPU at 1x", BENCH_MILLISECONDS},
                                  large_cpu = {"cpu_10x_ms", "CPU at 10x", BENCH_MILLISECONDS},
                                  ratio = {"cpu_ratio", "ratio", BENCH_RATIO},
                                  agent_ratio = {"agent_cpu_ratio", "ratio of the agent alone",
                                                 BENCH_RATIO},
                                  small_memory = {"peak_memory_mib", "agent's peak memory at 1x",
                                                  BENCH_MIB},
                                  large_memory = {"peak_memory_10x_mib",
                                                  "agent's peak memory at 10x", BENCH_MIB};

// One run against a new agent.
struct attempt {
  struct bench_agent agent;
  unsigned scale;
  uint64_t client_cpu_ns, ring_bytes;
};

// Runs `count` clients at once. A target with a channel is told when they have all attached.
static int capture(struct bench *bench, struct attempt *attempt, struct bench_process *target,
                   struct sonde_run settings, unsigned count, struct error *error) {
  struct sonde_run runs[FACTOR] = {0};
  int result = 0;
  for (unsigned i = 0; i < count && result == 0; i++) {
    runs[i] = settings;
    runs[i].address = attempt->agent.address;
    runs[i].number = i;
    result = sonde_attach(bench, &runs[i], target->pid, error);
  }
  attempt->ring_bytes = bench_ring_bytes(attempt->agent.process.pid);
  bench_release(target);
  if (target->has_channel)
    file_write_all(target->channel_fd, "", 1);
  for (unsigned i = 0; i < count; i++) {
    struct cost cost = {0};
    if (result == 0)
      result = sonde_finish(bench, &runs[i], &cost, error);
    attempt->client_cpu_ns += cost.client_cpu_ns;
    sonde_run_free(&runs[i]);
  }
  return result < 0 ? result : bench_wait(bench, target, error);
}

static int capture_workload(struct bench *bench, struct attempt *attempt, double seconds,
                            unsigned count, struct error *error) {
  struct bench_workload workload;
  AUTO_BENCH_PROCESS struct bench_process target = {.is_held = true};
  int result = bench_workload(bench, seconds, &workload, error);
  if (result == 0)
    result = bench_start(bench, &target, workload.arguments, error);
  return result < 0 ? result
                    : capture(bench, attempt, &target, (struct sonde_run){.hz = HZ}, count, error);
}

static int load_duration(struct bench *bench, struct attempt *attempt, struct error *error) {
  return capture_workload(bench, attempt, bench->seconds * attempt->scale, 1, error);
}

static int load_captures(struct bench *bench, struct attempt *attempt, struct error *error) {
  return capture_workload(bench, attempt, bench->seconds, attempt->scale, error);
}

// The work grows with the parts, so that each of them is sampled at either size.
static int capture_parts(struct bench *bench, struct attempt *attempt, int (*program)(void *parts),
                         unsigned count, struct error *error) {
  struct many_parts parts = {bench, count * attempt->scale,
                             (uint64_t)(bench->seconds * 0.2e9 / count)};
  AUTO_BENCH_PROCESS struct bench_process target = {
      .has_channel = true, .function = program, .context = &parts};
  int result = bench_start(bench, &target, BENCH_COMMAND("the target"), error);
  if (result == 0)
    result = bench_wait_for_channel(bench, &target, error);
  return result < 0 ? result
                    : capture(bench, attempt, &target, (struct sonde_run){.hz = HZ}, 1, error);
}

static int load_threads(struct bench *bench, struct attempt *attempt, struct error *error) {
  return capture_parts(bench, attempt, many_threads_main, THREADS, error);
}

static int load_modules(struct bench *bench, struct attempt *attempt, struct error *error) {
  int result = many_modules_prepare(bench, MODULES * attempt->scale, error);
  return result < 0 ? result : capture_parts(bench, attempt, many_modules_main, MODULES, error);
}

static int load_sessions(struct bench *bench, struct attempt *attempt, struct error *error) {
  struct client *clients[SESSIONS * FACTOR] = {0};
  unsigned count = SESSIONS * attempt->scale;
  unsigned requests = (unsigned)MAX(REQUESTS_PER_SESSION * bench->seconds, 1);
  int result = 0;
  for (unsigned i = 0; i < count && result == 0; i++)
    result = client_connect(attempt->agent.address, NULL, &clients[i], error);
  for (unsigned request = 0; request < requests; request++)
    for (unsigned i = 0; i < count && result == 0; i++) {
      struct client_call call = {.method = sonde_SessionMethod_SESSION_PING};
      if (client_call(clients[i], &call) < 0)
        result = ERROR(error, call.result, "%s", call.error.message);
    }
  for (unsigned i = 0; i < count; i++)
    client_close(clients[i]);
  return result;
}

static const struct load {
  const char *name;
  unsigned size; // at 1x; 0 for a time
  int (*apply)(struct bench *bench, struct attempt *attempt, struct error *error);
  double most_ratio; // 0 for FACTOR
} loads[] = {
    {"duration", 0, load_duration},
    {"threads", THREADS, load_threads},
    {"modules", MODULES, load_modules},
    [CAPTURES_LOAD] = {"sessions that capture", 1, load_captures, CAPTURES_RATIO},
    {"sessions that ask", SESSIONS, load_sessions},
};

static int measure(struct bench *bench, const struct load *load, unsigned scale, double *cpu_ms,
                   double *agent_ms, double *peak_mib, struct error *error) {
  struct attempt attempt = {.scale = scale};
  int result = bench_agent_start(bench, &attempt.agent, NULL, error);
  pid_t agent = attempt.agent.process.pid;
  uint64_t start_cpu_ns = bench_cpu_ns(agent);
  if (result == 0)
    result = load->apply(bench, &attempt, error);
  *peak_mib = (double)(bench_status_number(agent, "VmHWM") * KIB + attempt.ring_bytes) / MIB;
  bench_agent_free(&attempt.agent);
  *agent_ms = (double)(attempt.agent.process.cpu_ns - start_cpu_ns) / 1e6;
  *cpu_ms = *agent_ms + (double)attempt.client_cpu_ns / 1e6;
  return result;
}

static int run_case(struct bench *bench, size_t index, void *table, struct error *error) {
  const struct load *load = &loads[index];
  double size = load->size ? load->size : bench->seconds, cpu_ms[2] = {0}, agent_ms[2] = {0},
         peak_mib[2] = {0};
  char row[96];
  snprintf(row, sizeof row, "%s: %g and %g%s", load->name, size, size * FACTOR,
           load->size ? "" : " s");
  int result = measure(bench, load, 1, &cpu_ms[0], &agent_ms[0], &peak_mib[0], error);
  if (result == 0)
    result = measure(bench, load, FACTOR, &cpu_ms[1], &agent_ms[1], &peak_mib[1], error);
  // An ordinary user's limits on locked memory, threads or descriptors may not stretch this far.
  if (result < 0 && result != -EINTR && geteuid() != 0 && load->size) {
    bench_note(table, "Left out: %s. %s", row, error->message);
    return 0;
  }
  if (result < 0)
    return result;
  bench_record(table, row, &small_cpu, cpu_ms[0]);
  bench_record(table, row, &large_cpu, cpu_ms[1]);
  bench_record_at_most(table, row, &ratio, cpu_ms[1] / cpu_ms[0],
                       load->most_ratio > 0 ? load->most_ratio : FACTOR);
  bench_record(table, row, &agent_ratio, agent_ms[1] / agent_ms[0]);
  bench_record(table, row, &small_memory, peak_mib[0]);
  bench_record(table, row, &large_memory, peak_mib[1]);
  return 0;
}

int scaling_compare_captures(struct bench *bench, struct bench_table *table, struct error *error) {
  return run_case(bench, CAPTURES_LOAD, table, error);
}

static int run(struct bench *bench, struct error *error) {
  struct bench_table *table = bench_table(bench, "scaling", "Ten times the load");
  bench_note(table, "CPU is that of the agent, its helpers and each sonde record. Memory includes "
                    "the rings.");
  int result = sonde_warm_cache(bench, error);
  return result < 0 ? result : bench_rounds(bench, ARRAY_SIZE(loads), run_case, table, error);
}

const struct bench_suite scaling_suite = {
    "scaling", "ten times the duration, threads, modules and sessions", run};
