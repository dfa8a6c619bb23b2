// The time that sampling takes from a target, measured directly.
#include "bench/perf_run.h"
#include "bench/trial.h"

#include "proto/request_limits.h"
#include <errno.h>
#include <stdio.h>

enum {
  HZ = 999,
  MOST_CASES = 48,
  PERF_COPY_BYTES = 16384,
};

static const struct bench_measure taken = {"taken_us", "from the target", BENCH_MICROSECONDS, 0.5},
                                  agent = {"agent_us", "in the agent", BENCH_MICROSECONDS};

static const struct bench_server spinners[] = {
    {"1 KiB", {"the spinner"}, .function = spinner_main, .stack_bytes = KIB},
    {"8 KiB", {"the spinner"}, .function = spinner_main, .stack_bytes = 8 * KIB},
    {"56 KiB", {"the spinner"}, .function = spinner_main, .stack_bytes = 56 * KIB},
    {"500 KiB", {"the spinner"}, .function = spinner_main, .stack_bytes = 500 * KIB},
};

static const struct bench_server many_threads = {"2,000 threads that only switch",
                                                 {"the threads"},
                                                 .function = switcher_main,
                                                 .thread_count = 2000};

struct cases {
  struct bench_table *table;
  const struct bench_measure *measure;
  bool has_perf;
  size_t count;
  struct {
    char row[96];
    struct trial_settings settings;
  } all[MOST_CASES];
};

static void add(struct cases *cases, const char *profiler, struct trial_settings settings) {
  snprintf(cases->all[cases->count].row, sizeof cases->all[0].row, "%s, %s", settings.server->name,
           profiler);
  cases->all[cases->count++].settings = settings;
}

static void add_profilers(struct cases *cases, const struct bench_server *server) {
  add(cases, "sonde", (struct trial_settings){server, TRIAL_SONDE});
  add(cases, "sonde --source perf", (struct trial_settings){server, TRIAL_SONDE, .source = "perf"});
  unsigned copy_bytes =
      server->stack_bytes > PERF_COPY_BYTES ? LIMIT_STACK_COPY_BYTES : PERF_COPY_BYTES;
  if (cases->has_perf)
    add(cases, "perf dwarf", (struct trial_settings){server, TRIAL_PERF, .copy_bytes = copy_bytes});
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct cases *cases = context;
  const char *row = cases->all[index].row;
  struct trial_settings settings = cases->all[index].settings;
  settings.hz = HZ;
  settings.seconds = bench->seconds * (cases->measure == &taken ? 1 : 3);
  settings.wanted_margin = cases->measure->resolution / 2;
  AUTO_TRIAL struct trial trial = {0};
  int result = trial_run(bench, &settings, &trial, error);
  // Limits on threads, descriptors or locked memory may not stretch so far.
  if (result == -ECHILD) {
    bench_note(cases->table, "Left out: %s, as %s", row, error->message);
    return 0;
  }
  if (result < 0)
    return result;
  bench_record_differences(cases->table, row, cases->measure, trial.differences, trial.count);
  if (cases->measure == &taken)
    bench_record(cases->table, row, &agent, trial.agent_us);
  return 0;
}

static int run(struct bench *bench, struct error *error) {
  struct cases cases = {
      bench_table(bench, "sample_time", "The time of one sample at 999 Hz, by the stack in use"),
      &taken};
  int result = perf_probe(bench, cases.table, error);
  if (result < 0)
    return result;
  cases.has_perf = result;
  bench_note(cases.table, "From the gaps that a spinning thread sees in its clock, which leave out "
                          "effects on caches. Only BPF copies more than 64 KiB.");
  add(&cases, "kernel alone", (struct trial_settings){&spinners[0], TRIAL_KERNEL});
  for (size_t i = 0; i < ARRAY_SIZE(spinners); i++)
    add_profilers(&cases, &spinners[i]);
  if ((result = bench_rounds(bench, cases.count, run_case, &cases, error)) < 0)
    return result;
  bench_show(bench);

  cases = (struct cases){bench_table(bench, "slowdown", "Slowdown at 999 Hz"), &bench_slowdown,
                         cases.has_perf};
  const struct bench_server *server;
  for (size_t i = 0; (server = bench_server_at(i)); i++)
    if (bench_server_is_installed(server))
      add_profilers(&cases, server);
    else
      bench_note(cases.table, "%s is not installed, and is left out.", server->name);
  add_profilers(&cases, &bench_two_switching_threads);
  add_profilers(&cases, &many_threads);
  return bench_rounds(bench, cases.count, run_case, &cases, error);
}

const struct bench_suite overhead_suite = {
    "overhead", "the time taken from targets: deep stacks, interpreters, thousands of threads",
    run};

static int run_method(struct bench *bench, struct error *error) {
  struct cases cases = {bench_table(bench, "method", "Known slowdowns, as they are measured"),
                        &bench_slowdown};
  const struct bench_server *server = bench_server_usual();
  add(&cases, "no profiler", (struct trial_settings){server, TRIAL_NOTHING});
  add(&cases, "0.5% planted",
      (struct trial_settings){server, TRIAL_PLANTED, .planted_percent = 0.5});
  add(&cases, "2% planted", (struct trial_settings){server, TRIAL_PLANTED, .planted_percent = 2});
  return bench_rounds(bench, cases.count, run_case, &cases, error);
}

const struct bench_suite method_suite = {
    "method", "how well this machine can measure a slowdown: 0, 0.5% and 2% of planted work",
    run_method};
