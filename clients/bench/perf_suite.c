// What supervision adds to perf: the same recording by perf alone, and in each form of sonde perf.
#include "base/sibling.h"
#include "bench/bare_sample.h"
#include "bench/suite.h"
#include <errno.h>
#include <signal.h>
#include <stdio.h>

static const struct {
  const char *name;
  const char *flag; // for sonde perf; NULL for perf alone
} cases[] = {
    {"perf record"},
    {"sonde perf record", "--concurrent"},
    {"sonde perf record --direct", "--direct"},
    {"sonde perf record --collect", "--collect"},
};

static const struct bench_measure total_cpu = {"cpu_ms", "CPU, all but the target",
                                               BENCH_MILLISECONDS},
                                  agent_cpu = {"agent_cpu_ms", "of which the agent",
                                               BENCH_MILLISECONDS},
                                  agent_memory = {"agent_peak_memory_mib", "agent's peak memory",
                                                  BENCH_MIB},
                                  overrun = {"start_and_stop_ms", "start and stop",
                                             BENCH_MILLISECONDS},
                                  output = {"output_mib", "output", BENCH_MIB};

struct comparison {
  struct bench_table *table;
  const char *call_graph, *hz;
  char pid[16], seconds[32];
  bool perf_was_refused;
};

static int spin(void *context UNUSED) {
  for (;;)
    __asm__ volatile("");
  return 0;
}

// The options are those that the agent gives it, so that both write the same data.
static int run_perf_alone(struct bench *bench, struct comparison *comparison,
                          struct bench_process *process, struct error *error) {
  const char *last = bare_may_sample_kernel() ? "--inherit" /* the default */ : "--user-callchains";
  return bench_run(bench, process,
                   BENCH_COMMAND("perf", "record", "-o", "-", "--no-bpf-event",
                                 "--no-buildid-cache", "--buildid-mmap", "-F", comparison->hz,
                                 "--call-graph", comparison->call_graph, "-p", comparison->pid,
                                 last, "--", "sleep", comparison->seconds),
                   error);
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct comparison *comparison = context;
  const char *row = cases[index].name;
  struct bench_path path = bench_path(bench, "perf.data");
  AUTO_BENCH_PROCESS struct bench_process process = {0};
  AUTO_BENCH_AGENT struct bench_agent agent = {0};
  uint64_t agent_ns = 0, child_ns = 0, peak_kib = 0;
  int result;
  if (!cases[index].flag) {
    process.output_path = path.text;
    result = run_perf_alone(bench, comparison, &process, error);
    comparison->perf_was_refused = result < 0 && process.exit_status;
  } else if ((result = bench_agent_start(bench, &agent, NULL, error)) == 0) {
    uint64_t idle_ns = bench_cpu_ns(agent.process.pid);
    result = bench_run(bench, &process,
                       BENCH_COMMAND(bench->sonde, "-H", agent.address, "perf", "record",
                                     cases[index].flag, "-o", path.text, "-F", comparison->hz,
                                     "--call-graph", comparison->call_graph, "-p", comparison->pid,
                                     "--duration", comparison->seconds),
                       error);
    uint64_t own_ns = bench_cpu_ns(agent.process.pid);
    peak_kib = bench_status_number(agent.process.pid, "VmHWM");
    // perf's time is known only once the agent, which reaped it, has been waited for.
    if (result == 0)
      result = bench_stop(bench, &agent.process, SIGTERM, error);
    agent_ns = own_ns - idle_ns;
    child_ns = agent.process.cpu_ns - MIN(own_ns, agent.process.cpu_ns);
  }
  if (result < 0)
    return result;
  struct bench_table *table = comparison->table;
  bench_record(table, row, &total_cpu, (double)(process.cpu_ns + agent_ns + child_ns) / 1e6);
  bench_record(table, row, &overrun, (double)process.wall_ns / 1e6 - bench->seconds * 1e3);
  bench_record(table, row, &output, (double)bench_file_size(path.text) / MIB);
  if (cases[index].flag) {
    bench_record(table, row, &agent_cpu, (double)agent_ns / 1e6);
    bench_record(table, row, &agent_memory, (double)peak_kib / KIB);
  }
  bench_remove(bench, "perf.data");
  return 0;
}

static int run(struct bench *bench, struct error *error) {
  struct comparison comparison = {.call_graph = "dwarf", .hz = "2000"};
  comparison.table =
      bench_table(bench, "record", "Recording one busy thread for %g s at %s Hz, with stack copies",
                  bench->seconds, comparison.hz);
  if (!program_is_installed("perf")) {
    bench_note(comparison.table, "perf is not installed.");
    return 0;
  }
  AUTO_BENCH_PROCESS struct bench_process target = {.function = spin};
  int result = bench_start(bench, &target, BENCH_COMMAND("spin"), error);
  if (result < 0)
    return result;
  snprintf(comparison.pid, sizeof comparison.pid, "%d", target.pid);
  snprintf(comparison.seconds, sizeof comparison.seconds, "%.3f", bench->seconds);
  result = bench_rounds(bench, ARRAY_SIZE(cases), run_case, &comparison, error);
  if (comparison.perf_was_refused && result != -EINTR) {
    bench_note(comparison.table, "perf cannot record here: %s", error->message);
    return 0;
  }
  bench_note(comparison.table, "sonde also waits for its file to reach the disk; perf does not.");
  return result;
}

const struct bench_suite perf_suite = {"perf", "supervised perf beside perf run directly", run};
