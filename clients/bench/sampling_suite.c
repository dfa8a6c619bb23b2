// One fixed piece of work, run alone and under each profiler, at each rate.
#include "bench/bare_sample.h"
#include "bench/perf_run.h"
#include "bench/sonde_run.h"
#include "bench/trial.h"

#include "bench/render.h"
#include "proto/request_limits.h"
#include <errno.h>
#include <stdio.h>

enum profiler {
  NO_PROFILER,
  KERNEL_ALONE,
  SONDE,
  PERF_FRAME_POINTERS,
  PERF_DWARF,
  PERF_DWARF_COMPRESSED,
  PROFILER_COUNT,
};

enum {
  SEARCH_HZ = 1999,
  LARGEST_COPY_KIB = 64,
  TRIAL_DURATIONS = 2,
};

static const struct bench_measure sample_cpu = {"cpu_per_sample_us", "CPU/sample",
                                                BENCH_MICROSECONDS},
                                  client_cpu = {"client_cpu_ms", "client CPU", BENCH_MILLISECONDS},
                                  memory = {"peak_memory_mib", "memory", BENCH_MIB},
                                  sample_size = {"bytes_per_sample", "per sample", BENCH_BYTES},
                                  lost = {"lost_percent", "lost", BENCH_PERCENT},
                                  whole = {"whole_stacks_percent", "whole", BENCH_PERCENT},
                                  stall = {"longest_stall_ms", "stall", BENCH_MILLISECONDS};

struct outcome {
  uint64_t target_wall_ns;
  double bare_sample_us;
  struct cost cost;
  struct trial trial; // unless the workload is the user's
};

struct sampling {
  struct bench_workload workload;
  const char *const *command;
  size_t profiler_count;
  unsigned copy_bytes; // for perf's DWARF mode
  double best_whole_percent;

  uint32_t hz;
  struct outcome (*rounds)[PROFILER_COUNT];
  size_t finished_runs;
};

static int target_run(struct bench *bench, struct bench_process *target, struct outcome *outcome,
                      struct error *error) {
  bench_release(target);
  int result = bench_wait(bench, target, error);
  outcome->target_wall_ns = target->wall_ns;
  return result;
}

static int under_kernel(struct bench *bench, uint32_t hz, struct bench_process *target,
                        struct outcome *outcome, struct error *error) {
  CLEANUP(bare_sampler_free) struct bare_sampler sampler = {0};
  int result = bare_sample_time(hz, MIN(bench->seconds, 0.2), &outcome->bare_sample_us, error);
  if (result == 0)
    result = bare_sampler_attach(&sampler, target->pid, hz, error);
  return result < 0 ? result : target_run(bench, target, outcome, error);
}

static int under_sonde(struct bench *bench, uint32_t hz, struct bench_process *target,
                       struct outcome *outcome, struct error *error) {
  AUTO_BENCH_AGENT struct bench_agent agent = {0};
  AUTO_SONDE_RUN struct sonde_run run = {agent.address, hz};
  int result = bench_agent_start(bench, &agent, NULL, error);
  if (result == 0)
    result = sonde_attach(bench, &run, target->pid, error);
  uint64_t start_cpu_ns = bench_cpu_ns(agent.process.pid);
  if (result == 0)
    result = target_run(bench, target, outcome, error);
  if (result == 0)
    result = sonde_finish(bench, &run, &outcome->cost, error);
  outcome->cost.recorder_cpu_ns = bench_cpu_ns(agent.process.pid) - start_cpu_ns;
  return result;
}

static int under_perf(struct bench *bench, struct perf_run settings, struct bench_process *target,
                      struct outcome *outcome, struct error *error) {
  AUTO_PERF_RUN struct perf_run run = settings;
  run.is_tuned = true;
  run.build_id_folder = "build-ids";
  int result = perf_attach(bench, &run, target->pid, error);
  if (result == 0)
    result = target_run(bench, target, outcome, error);
  if (result == 0)
    result = perf_finish(bench, &run, &outcome->cost, error);
  outcome->cost.recorder_cpu_ns -= MIN(run.start_cpu_ns, outcome->cost.recorder_cpu_ns);
  return result;
}

// The target is held until its profiler is ready, so no profiler's start counts as a slowdown.
static int profile(struct bench *bench, const struct sampling *sampling, enum profiler profiler,
                   struct outcome *outcome, struct error *error) {
  AUTO_BENCH_PROCESS struct bench_process target = {0};
  int result = bench_start_loaded(bench, &target, sampling->command, error);
  if (result < 0)
    return result;
  if (profiler == NO_PROFILER)
    return target_run(bench, &target, outcome, error);
  if (profiler == KERNEL_ALONE)
    return under_kernel(bench, sampling->hz, &target, outcome, error);
  if (profiler == SONDE)
    return under_sonde(bench, sampling->hz, &target, outcome, error);
  struct perf_run settings = {sampling->hz,
                              profiler == PERF_FRAME_POINTERS ? 0 : sampling->copy_bytes,
                              profiler == PERF_DWARF_COMPRESSED};
  return under_perf(bench, settings, &target, outcome, error);
}

static int measure_slowdown(struct bench *bench, const struct sampling *sampling,
                            enum profiler profiler, struct trial *trial, struct error *error) {
  static const enum trial_profiler kinds[PROFILER_COUNT] = {
      TRIAL_NOTHING, TRIAL_KERNEL, TRIAL_SONDE, TRIAL_PERF, TRIAL_PERF, TRIAL_PERF};
  struct trial_settings settings = {bench_server_usual(),
                                    kinds[profiler],
                                    sampling->hz,
                                    TRIAL_DURATIONS * bench->seconds,
                                    .copy_bytes = profiler >= PERF_DWARF ? sampling->copy_bytes : 0,
                                    .compresses = profiler == PERF_DWARF_COMPRESSED};
  return trial_run(bench, &settings, trial, error);
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct sampling *sampling = context;
  struct outcome *round = sampling->rounds[sampling->finished_runs / sampling->profiler_count];
  int result = profile(bench, sampling, (enum profiler)index, &round[index], error);
  if (result == 0 && !bench->command)
    result = measure_slowdown(bench, sampling, (enum profiler)index, &round[index].trial, error);
  sampling->finished_runs += result == 0;
  return result;
}

static unsigned copy_bytes_for(unsigned kib) {
  return MIN(kib * KIB, LIMIT_STACK_COPY_BYTES);
}

static int try_copy(struct bench *bench, struct sampling *sampling, unsigned kib,
                    double *whole_percent, struct error *error) {
  bench_progress(bench, "trying perf with a %u KiB stack copy", kib);
  sampling->copy_bytes = copy_bytes_for(kib);
  struct outcome outcome = {0};
  int result = profile(bench, sampling, PERF_DWARF, &outcome, error);
  *whole_percent = outcome.cost.samples ? cost_whole_percent(&outcome.cost) : 0;
  return result;
}

// Bisects for the smallest copy that gives within three points of the largest's whole stacks.
static int search_copy(struct bench *bench, struct sampling *sampling, struct error *error) {
  sampling->hz = SEARCH_HZ;
  unsigned too_small = 0, enough = LARGEST_COPY_KIB;
  int result = try_copy(bench, sampling, enough, &sampling->best_whole_percent, error);
  while (result == 0 && too_small + 1 < enough) {
    unsigned kib = (too_small + enough) / 2;
    double whole_percent;
    result = try_copy(bench, sampling, kib, &whole_percent, error);
    *(whole_percent >= sampling->best_whole_percent - 3 ? &enough : &too_small) = kib;
  }
  sampling->copy_bytes = copy_bytes_for(enough);
  return result;
}

static int prepare_perf(struct bench *bench, struct sampling *sampling, struct bench_table *table,
                        struct error *error) {
  int result = perf_probe(bench, table, error);
  if (result <= 0)
    return result;
  if (!bench->command)
    result = bench_workload(bench, MIN(bench->seconds, 0.2), &sampling->workload, error);
  if (result >= 0)
    result = search_copy(bench, sampling, error);
  if (result < 0)
    return result;
  sampling->profiler_count = PROFILER_COUNT;
  bench_note(table,
             "perf has --no-buildid, --no-bpf-event, rings that suit the rate, and the smallest "
             "stack copy that gives about as many whole stacks as its largest does (%.0f%%).",
             sampling->best_whole_percent);
  return 0;
}

// One more run, which also warms the page cache for those that are timed.
static int measure_steady_state(struct bench *bench, const struct sampling *sampling,
                                struct cost *steady, struct error *error) {
  bench_progress(bench, "warming up at %u Hz", sampling->hz);
  AUTO_BENCH_AGENT struct bench_agent agent = {0};
  AUTO_BENCH_PROCESS struct bench_process target = {0};
  struct cost all;
  int result = bench_agent_start(bench, &agent, NULL, error);
  if (result == 0)
    result = bench_start_loaded(bench, &target, sampling->command, error);
  if (result == 0)
    result = sonde_watch(bench, &agent, &target, (sonde_ProfileRequest){.hz = sampling->hz}, &all,
                         steady, error);
  return result < 0 ? result : bench_wait(bench, &target, error);
}

static void record_cost(struct bench_table *table, const char *row, const struct cost *cost,
                        const struct cost *steady) {
  bench_record(table, row, &sample_cpu, cost_per_sample(cost, cost->recorder_cpu_ns) / 1e3);
  bench_record(table, row, &client_cpu, (double)cost->client_cpu_ns / 1e6);
  bench_record(table, row, &memory, (double)cost->recorder_peak_bytes / MIB);
  if (steady)
    bench_record(table, row, &sample_size, cost_per_sample(steady, steady->sample_bytes));
  bench_record(table, row, &lost, cost_lost_percent(cost));
  bench_record(table, row, &whole, cost_whole_percent(cost));
}

static void record_rounds(const struct sampling *sampling, const struct cost *steady,
                          struct bench_table *table) {
  char names[PROFILER_COUNT][32] = {"no profiler", "kernel alone", "sonde", "perf -g"};
  snprintf(names[PERF_DWARF], sizeof names[0], "perf dwarf,%u", sampling->copy_bytes);
  snprintf(names[PERF_DWARF_COMPRESSED], sizeof names[0], "perf dwarf,%u -z", sampling->copy_bytes);
  size_t rounds = sampling->finished_runs / sampling->profiler_count;
  double alone_ns[LIMIT_BENCH_ROUNDS] = {0};
  for (size_t i = 0; i < rounds; i++)
    alone_ns[i] = (double)sampling->rounds[i][NO_PROFILER].target_wall_ns;
  double usual_ns = bench_summarize(alone_ns, MAX(rounds, 1U)).median;
  for (size_t i = 0; i < rounds; i++)
    for (size_t profiler = 0; profiler < sampling->profiler_count; profiler++) {
      const struct outcome *round = sampling->rounds[i], *outcome = &round[profiler];
      const char *row = names[profiler];
      double base_ns = profiler ? (double)round[NO_PROFILER].target_wall_ns : usual_ns;
      double whole_run = bench_change_percent((double)outcome->target_wall_ns, base_ns);
      const struct trial *trial = &outcome->trial;
      bench_record_differences(table, row, &bench_slowdown,
                               trial->count ? trial->differences : &whole_run,
                               MAX(trial->count, 1U));
      if (profiler == KERNEL_ALONE)
        bench_record(table, row, &sample_cpu, outcome->bare_sample_us);
      if (profiler > SONDE)
        record_cost(table, row, &outcome->cost, &outcome->cost);
      if (profiler == SONDE) {
        record_cost(table, row, &outcome->cost, i ? NULL : steady);
        bench_record(table, row, &stall, (double)outcome->cost.longest_stall_ns / 1e6);
      }
    }
  if (rounds && !sampling->rounds[0][0].trial.count)
    bench_note(table,
               "Alone, the command takes %s s. Its slowdown is from whole runs, so more "
               "--rounds resolve it better.",
               bench_figure(usual_ns / 1e9).text);
}

static int prepare(struct bench *bench, struct sampling *sampling, struct bench_table *table,
                   struct error *error) {
  bench_note(table, "CPU/sample and memory (its peak, with rings) are sonded's or perf record's; "
                    "the client is sonde record or perf script. For the kernel alone, CPU/sample "
                    "is the time that a sample with no stack takes from the target.");
  int result = sonde_warm_cache(bench, error);
  if (result == 0)
    result = prepare_perf(bench, sampling, table, error);
  if (result == 0 && !bench->command)
    result = bench_workload(bench, bench->seconds, &sampling->workload, error);
  return result;
}

static int run(struct bench *bench, struct error *error) {
  struct sampling sampling = {.profiler_count = SONDE + 1};
  sampling.command =
      bench->command ? (const char *const *)bench->command : sampling.workload.arguments;
  AUTO_FREE void *rounds = sampling.rounds = calloc(bench->rounds, sizeof *sampling.rounds);
  if (!rounds)
    return ERROR(error, -ENOMEM, "out of memory");
  int result = bench->command ? 0 : bench_workload(bench, 0, &sampling.workload, error);
  const char *name = bench->command ? bench->command[0] : sampling.workload.name;
  for (size_t i = 0; result == 0 && i < bench->rate_count; i++) {
    char key[32];
    snprintf(key, sizeof key, "sampling_%u_hz", bench->rates_hz[i]);
    struct bench_table *table = bench_table(bench, key, "Sampling %s at %s Hz", name,
                                            bench_figure(bench->rates_hz[i]).text);
    if (i == 0)
      result = prepare(bench, &sampling, table, error);
    sampling.hz = bench->rates_hz[i];
    sampling.finished_runs = 0;
    struct cost steady = {0};
    if (result == 0)
      result = measure_steady_state(bench, &sampling, &steady, error);
    if (result == 0)
      result = bench_rounds(bench, sampling.profiler_count, run_case, &sampling, error);
    record_rounds(&sampling, &steady, table);
    for (size_t run = 0; run < (size_t)bench->rounds * PROFILER_COUNT; run++)
      trial_free(&sampling.rounds[run / PROFILER_COUNT][run % PROFILER_COUNT].trial);
    if (result == 0)
      bench_show(bench);
  }
  return result;
}

const struct bench_suite sampling_suite = {
    "sampling", "slowdown, CPU, memory and bytes beside perf, at each rate (the default)", run};
