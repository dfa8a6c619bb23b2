// What a recorder costs, and how well it keeps to a CPU budget that is far below its demand.
#include "bench/recorder_run.h"

#include "base/clock.h"
#include "base/quantity.h"
#include <math.h>

enum {
  BUSY_CORES = 2,
  SETTLING_S = 3,
  SETTLING_TRIES = 20,
  QUIET_MS = 2,
  COST_S = 20,
  BUDGET_S = 8,
};

static const struct bench_measure cpu = {"cpu_percent", "CPU of one core", BENCH_PERCENT},
                                  memory = {"memory_mib", "memory", BENCH_MIB},
                                  bytes = {"bytes_per_second", "history a second", BENCH_BYTES},
                                  whole = {"whole_percent", "whole", BENCH_PERCENT},
                                  spent = {"spent_ratio", "CPU over budget", BENCH_RATIO},
                                  mistake = {"error_percent", "error of the total", BENCH_PERCENT},
                                  rate = {"hz", "rate at the end, Hz", BENCH_COUNT};

static const struct variant {
  const char *name, *state_size;
  uint32_t hz, cpu_budget_ppm;
} variants[] = {
    {"in memory"},
    {"with a state folder", "256M"},
    {"9,999 Hz in 0.5%", NULL, 9999, 5000},
    {"9,999 Hz in 0.1%", NULL, 9999, 1000},
};

struct scene {
  struct bench_table *costs, *budgets;
  struct bench_workload workload;
};

struct reading {
  uint64_t unix_ns, agent_cpu_ns, target_cpu_ns;
  sonde_Recorder recorder;
};

// The agent's time for the listing is outside what lies between two readings.
static int take_reading(struct recorder_run *run, const struct bench_process *targets,
                        bool is_first, struct reading *reading, struct error *error) {
  int result = is_first ? recorder_run_describe(run, &reading->recorder, error) : 0;
  reading->unix_ns = clock_read_ns(CLOCK_REALTIME);
  reading->agent_cpu_ns = recorder_run_cpu_ns(run);
  reading->target_cpu_ns = 0;
  for (size_t i = 0; i < BUSY_CORES; i++)
    reading->target_cpu_ns += bench_cpu_ns(targets[i].pid);
  return is_first ? result : recorder_run_describe(run, &reading->recorder, error);
}

// Past the start, when each file's names and the kernel's are stored once.
static int settle(struct bench *bench, const struct recorder_run *run, struct error *error) {
  int result = bench_sleep(bench, SETTLING_S * bench->seconds, error);
  for (uint64_t cpu_ns = 0, tries = 0; result == 0 && tries < SETTLING_TRIES &&
                                       recorder_run_cpu_ns(run) - cpu_ns > QUIET_MS * NS_PER_MS;
       tries++) {
    cpu_ns = recorder_run_cpu_ns(run);
    result = bench_sleep(bench, bench->seconds / 2, error);
  }
  return result;
}

static int measure(struct bench *bench, const struct scene *scene, const struct variant *variant,
                   struct recorder_run *run, const struct bench_process *targets,
                   struct error *error) {
  struct reading first, last;
  struct dumped dumped;
  bool is_tight = variant->cpu_budget_ppm;
  int result = is_tight ? 0 : settle(bench, run, error);
  if (result < 0 || (result = take_reading(run, targets, true, &first, error)) < 0 ||
      (result = bench_sleep(bench, (is_tight ? BUDGET_S : COST_S) * bench->seconds, error)) < 0 ||
      (result = take_reading(run, targets, false, &last, error)) < 0)
    return result;
  uint64_t memory_bytes = recorder_run_memory_bytes(run);
  if ((result = recorder_run_dump(run, first.unix_ns, last.unix_ns, &dumped, error)) < 0)
    return result;
  double elapsed_ns = (double)(last.unix_ns - first.unix_ns);
  double share = (double)(last.agent_cpu_ns - first.agent_cpu_ns) / elapsed_ns;
  if (is_tight) {
    double truth_ns = (double)(last.target_cpu_ns - first.target_cpu_ns);
    bench_record_at_most(scene->budgets, variant->name, &spent,
                         share * PPM_PER_WHOLE / variant->cpu_budget_ppm, 1.2);
    bench_record_at_most(scene->budgets, variant->name, &mistake,
                         fabs(100 * (double)dumped.time_ns / truth_ns - 100), 10);
    bench_record(scene->budgets, variant->name, &rate, last.recorder.current_hz);
    return 0;
  }
  bench_record_at_most(scene->costs, variant->name, &cpu, 100 * share, 0.05);
  bench_record(scene->costs, variant->name, &memory, (double)memory_bytes / MIB);
  bench_record(scene->costs, variant->name, &bytes,
               (double)(last.recorder.history_bytes - first.recorder.history_bytes) * 1e9 /
                   elapsed_ns);
  bench_record(scene->costs, variant->name, &whole, dumped.whole_percent);
  return 0;
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  const struct scene *scene = context;
  const struct variant *variant = &variants[index];
  struct bench_process targets[BUSY_CORES] = {0};
  CLEANUP(recorder_run_free)
  struct recorder_run run = {{.hz = variant->hz, .cpu_budget_ppm = variant->cpu_budget_ppm},
                             variant->state_size};
  int result = 0;
  for (size_t i = 0; result == 0 && i < BUSY_CORES; i++) {
    result = bench_start(bench, &targets[i], scene->workload.arguments, error);
    run.settings.target.pids[run.settings.target.pids_count++] = (uint32_t)targets[i].pid;
  }
  if (result == 0 && recorder_run_start(bench, &run, error) < 0) {
    bench_note(variant->hz ? scene->budgets : scene->costs, "%s was not measured: %s",
               variant->name, error->message);
    result = bench_sleep(bench, 0, error);
  } else if (result == 0) {
    result = measure(bench, scene, variant, &run, targets, error);
  }
  for (size_t i = 0; i < BUSY_CORES; i++)
    bench_process_free(&targets[i]);
  return result;
}

static int run(struct bench *bench, struct error *error) {
  struct scene scene;
  int result =
      bench_workload(bench, 3 * (SETTLING_S + COST_S) * bench->seconds + 1, &scene.workload, error);
  if (result < 0)
    return result;
  scene.costs = bench_table(bench, "recorder_cost", "A recorder at 19 Hz, on %s twice over",
                            scene.workload.name);
  scene.budgets =
      bench_table(bench, "recorder_budget", "A recorder whose CPU budget is far below its demand");
  return bench_rounds(bench, ARRAY_SIZE(variants), run_case, &scene, error);
}

const struct bench_suite recorder_suite = {
    .name = "recorder",
    .summary = "the recorder's cost, and its CPU budget",
    .run = run,
};
