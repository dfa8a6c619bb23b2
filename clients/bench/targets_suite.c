// The figures that sonde is meant to stay under, each beside its target.
#include "bench/bare_sample.h"
#include "bench/perf_run.h"
#include "bench/programs.h"
#include "bench/scaling.h"
#include "bench/sonde_run.h"
#include "bench/trial.h"

#include "base/clock.h"
#include "base/sibling.h"
#include "run/arguments.h"
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>

enum {
  USUAL_HZ = 999,
  HIGH_HZ = 9999,
  PERF_COPY_BYTES = 16384,
  // In multiples of --duration.
  LONG_RUN = 10,
  SHORT_RUN = 3,
  MANY_CPUS = 256,

  TARGET_PEAK_MIB = 6,
  TARGET_LARGE_PROGRAM_MIB = 8,
  TARGET_MANY_CPUS_MIB = 16,
  TARGET_SWITCHING_PERCENT = 5,
  TARGET_IDLE_MIB = 3,
  TARGET_SAMPLE_BYTES = 16,
  TARGET_STALL_MS = 5,
};

#define TARGET_WARM_SHARE_OF_PERF (1.0 / 25)
#define TARGET_COLD_SHARE_OF_PERF (1.0 / 15)
#define TARGET_SHARE_OF_KERNEL 0.5

static const struct bench_measure
    all_cpu = {"cpu_ms", "CPU in all", BENCH_MILLISECONDS},
    share_of_perf = {"cpu_to_perf_ratio", "of perf's CPU", BENCH_RATIO},
    memory = {"peak_memory_mib", "peak memory", BENCH_MIB},
    client_memory = {"client_peak_memory_mib", "client memory", BENCH_MIB},
    whole = {"whole_stacks_percent", "whole stacks", BENCH_PERCENT},
    sample_cpu = {"cpu_per_sample_us", "agent CPU per sample", BENCH_MICROSECONDS},
    bare_cpu = {"bare_sample_us", "kernel's bare sample", BENCH_MICROSECONDS},
    share_of_kernel = {"cpu_to_bare_ratio", "ratio of the two", BENCH_RATIO},
    sample_size = {"bytes_per_sample", "wire bytes per sample", BENCH_BYTES},
    lost = {"lost_samples", "lost samples", BENCH_COUNT},
    samples = {"samples", "samples", BENCH_COUNT},
    stall = {"longest_stall_ms", "longest loop stall", BENCH_MILLISECONDS},
    wake_ups = {"wake_ups", "wake-ups", BENCH_COUNT}, resident = {"rss_mib", "RSS", BENCH_MIB};

// From attaching to folded stacks, or for perf to the text that would be folded.
static const struct route {
  const char *name;
  bool is_perf, is_cold, is_tuned, skips_inlined;
  size_t rival; // for sonde, the route of perf that it is set against
} routes[] = {
    {"perf, cold cache", .is_perf = true, .is_cold = true},
    {"perf, warm cache", .is_perf = true},
    {"perf --no-buildid --no-bpf-event", .is_perf = true, .is_tuned = true},
    {"sonde, cold cache", .is_cold = true, .rival = 0},
    {"sonde, warm cache", .rival = 1},
    {"sonde --no-inline, cold cache", .is_cold = true, .skips_inlined = true, .rival = 0},
    {"sonde --no-inline, warm cache", .skips_inlined = true, .rival = 1},
};

struct targets {
  struct bench_table *table;
  struct bench_workload workload; // outlasts any run
  size_t first_route, finished_runs;
  struct cost costs[ARRAY_SIZE(routes)];
};

// Returns once the program is past its start.
static int workload_start(struct bench *bench, const struct targets *targets,
                          struct bench_process *target, struct error *error) {
  int result = bench_start(bench, target, targets->workload.arguments, error);
  for (int ms = 0; result == 0 && bench_cpu_ns(target->pid) < 30 * NS_PER_MS; ms += 5)
    result = ms < LIMIT_BENCH_PATIENCE_MS
                 ? bench_sleep(bench, 0.005, error)
                 : ERROR(error, -ETIMEDOUT, "%s does not run", targets->workload.name);
  return result;
}

static int route_follow(struct bench *bench, const struct targets *targets,
                        const struct route *route, double seconds, struct cost *cost,
                        struct error *error) {
  AUTO_BENCH_PROCESS struct bench_process target = {0};
  int result = workload_start(bench, targets, &target, error);
  bench_remove(bench, "cold");
  if (result < 0)
    return result;
  if (route->is_perf) {
    AUTO_PERF_RUN struct perf_run run = {USUAL_HZ, PERF_COPY_BYTES, .is_tuned = route->is_tuned,
                                         .build_id_folder = route->is_cold ? "cold" : "build-ids"};
    result = perf_attach(bench, &run, target.pid, error);
    if (result == 0)
      result = bench_sleep(bench, seconds, error);
    // perf takes a while to notice that it should stop, and must get no more samples than sonde.
    kill(target.pid, SIGSTOP);
    return result < 0 ? result : perf_finish(bench, &run, cost, error);
  }
  AUTO_SONDE_RUN struct sonde_run run = {NULL, USUAL_HZ, seconds, route->skips_inlined,
                                         .process.cache_name = route->is_cold ? "cold" : NULL};
  result = sonde_attach(bench, &run, target.pid, error);
  if (result == 0)
    result = sonde_finish(bench, &run, cost, error);
  return result;
}

static double route_cpu_ms(const struct targets *targets, size_t index) {
  const struct cost *cost = &targets->costs[index];
  // sonde's agent is a child of its client, and is counted with it.
  return (double)(cost->client_cpu_ns + (routes[index].is_perf ? cost->recorder_cpu_ns : 0)) / 1e6;
}

static void record_routes(const struct targets *targets) {
  struct bench_table *table = targets->table;
  for (size_t i = targets->first_route; i < ARRAY_SIZE(routes); i++) {
    const char *row = routes[i].name;
    bench_record(table, row, &all_cpu, route_cpu_ms(targets, i));
    if (!routes[i].is_perf && targets->first_route == 0)
      bench_record_at_most(table, row, &share_of_perf,
                           route_cpu_ms(targets, i) / route_cpu_ms(targets, routes[i].rival),
                           routes[i].is_cold ? TARGET_COLD_SHARE_OF_PERF
                                             : TARGET_WARM_SHARE_OF_PERF);
    if (routes[i].is_cold || routes[i].skips_inlined)
      continue;
    const struct cost *cost = &targets->costs[i];
    bench_record(table, row, &samples, (double)cost->samples);
    bench_record(table, row, &whole, cost_whole_percent(cost));
    bench_record(table, row, &memory, (double)cost->recorder_peak_bytes / MIB);
    bench_record(table, row, &client_memory, (double)cost->client_peak_bytes / MIB);
  }
}

static int run_route(struct bench *bench, size_t index, void *context, struct error *error) {
  struct targets *targets = context;
  index += targets->first_route;
  int result = route_follow(bench, targets, &routes[index], LONG_RUN * bench->seconds,
                            &targets->costs[index], error);
  if (result == 0 && ++targets->finished_runs % (ARRAY_SIZE(routes) - targets->first_route) == 0)
    record_routes(targets);
  return result;
}

static int compare_with_perf(struct bench *bench, struct targets *targets, struct error *error) {
  targets->table =
      bench_table(bench, "attach", "Targets: %g s of %s at 999 Hz, from attach to stacks",
                  LONG_RUN * bench->seconds, targets->workload.name);
  targets->table->is_list = true;
  int has_perf = perf_probe(bench, targets->table, error);
  int result = has_perf < 0 ? has_perf : sonde_warm_cache(bench, error);
  while (!has_perf && routes[targets->first_route].is_perf)
    targets->first_route++;
  if (result == 0 && has_perf) {
    bench_note(targets->table,
               "perf is `perf record --call-graph dwarf,16384` plus `perf script --no-inline`, and "
               "its cache is --buildid-dir. sonde's holds inflated debug info. Cold is set against "
               "cold and warm against warm, from the same round.");
    result =
        route_follow(bench, targets, &routes[1], MIN(bench->seconds, 0.5), targets->costs, error);
  }
  return result < 0 ? result
                    : bench_rounds(bench, ARRAY_SIZE(routes) - targets->first_route, run_route,
                                   targets, error);
}

// Buffers grow with the CPUs, and the target for memory is stated for two.
static int keep_to_two_cpus(pid_t pid, sonde_Target *target, struct error *error) {
  cpu_set_t allowed, chosen;
  if (sysconf(_SC_NPROCESSORS_ONLN) <= 2 || sched_getaffinity(0, sizeof allowed, &allowed) < 0)
    return 0;
  CPU_ZERO(&chosen);
  AUTO_BUFFER struct buffer list = {0};
  for (size_t cpu = 0; cpu < CPU_SETSIZE && CPU_COUNT(&chosen) < 2; cpu++)
    if (CPU_ISSET(cpu, &allowed)) {
      CPU_SET(cpu, &chosen);
      buffer_printf(&list, "%s%zu", list.size ? "," : "", cpu);
    }
  sched_setaffinity(pid, sizeof chosen, &chosen);
  return target_option_parse('C', buffer_text(&list), target, error) < 0 ? -EINVAL : 0;
}

struct observation {
  struct bench_agent agent;
  struct bench_process target;
  struct cost cost, steady;
};

static void observation_free(struct observation *observation) {
  bench_process_free(&observation->target);
  bench_agent_free(&observation->agent);
}

// With a new agent, whose peak memory is then this capture's.
static int observe(struct bench *bench, struct observation *seen, uint32_t hz, unsigned length,
                   struct error *error) {
  sonde_ProfileRequest request = {.hz = hz,
                                  .duration_ns = (uint64_t)(length * bench->seconds * 1e9)};
  int result = keep_to_two_cpus(seen->target.pid, &request.target, error);
  if (result == 0)
    result = bench_agent_start(bench, &seen->agent, NULL, error);
  if (result == 0)
    result =
        sonde_watch(bench, &seen->agent, &seen->target, request, &seen->cost, &seen->steady, error);
  bench_process_free(&seen->target);
  return result;
}

static void record_footprint(struct bench_table *table, const char *row, const struct cost *cost,
                             double most_mib) {
  bench_record_at_most(table, row, &memory, (double)cost->recorder_peak_bytes / MIB, most_mib);
  bench_record_at_most(table, row, &stall, (double)cost->longest_stall_ns / 1e6, TARGET_STALL_MS);
  bench_record(table, row, &whole, cost_whole_percent(cost));
}

static int measure_idleness(struct bench *bench, struct bench_table *table, const char *row,
                            pid_t agent, struct error *error) {
  // It may still be tidying up after the last request.
  int result = bench_sleep(bench, MIN(bench->seconds, 0.2), error);
  uint64_t before = bench_status_number(agent, "voluntary_ctxt_switches");
  if (result == 0)
    result = bench_sleep(bench, SHORT_RUN * bench->seconds, error);
  if (result < 0)
    return result;
  bench_record_at_most(table, row, &wake_ups,
                       (double)(bench_status_number(agent, "voluntary_ctxt_switches") - before), 0);
  bench_record_at_most(table, row, &resident, (double)bench_status_number(agent, "VmRSS") / KIB,
                       TARGET_IDLE_MIB);
  return 0;
}

static int case_idle(struct bench *bench, struct targets *targets, struct error *error) {
  AUTO_BENCH_AGENT struct bench_agent agent = {0};
  int result = bench_agent_start(bench, &agent, NULL, error);
  return result < 0 ? result
                    : measure_idleness(bench, targets->table, "idle", agent.process.pid, error);
}

static int case_usual_rate(struct bench *bench, struct targets *targets, struct error *error) {
  CLEANUP(observation_free) struct observation seen = {0};
  double bare_us = 0;
  int result = bare_sample_time(USUAL_HZ, bench->seconds, &bare_us, error);
  if (result == 0)
    result = workload_start(bench, targets, &seen.target, error);
  if (result == 0)
    result = observe(bench, &seen, USUAL_HZ, LONG_RUN, error);
  if (result < 0)
    return result;
  struct bench_table *table = targets->table;
  const char *row = targets->workload.name;
  double sample_us = cost_per_sample(&seen.cost, seen.cost.recorder_cpu_ns) / 1e3;
  bench_record(table, row, &sample_cpu, sample_us);
  bench_record(table, row, &bare_cpu, bare_us);
  bench_record_at_most(table, row, &share_of_kernel, sample_us / bare_us, TARGET_SHARE_OF_KERNEL);
  bench_record_at_most(table, row, &sample_size,
                       cost_per_sample(&seen.steady, seen.steady.sample_bytes),
                       TARGET_SAMPLE_BYTES);
  record_footprint(table, row, &seen.cost, TARGET_PEAK_MIB);
  return measure_idleness(bench, table, "idle after that capture", seen.agent.process.pid, error);
}

static int case_high_rate(struct bench *bench, struct targets *targets, struct error *error) {
  CLEANUP(observation_free) struct observation seen = {0};
  int result = workload_start(bench, targets, &seen.target, error);
  if (result == 0)
    result = observe(bench, &seen, HIGH_HZ, SHORT_RUN, error);
  if (result < 0)
    return result;
  char row[64];
  snprintf(row, sizeof row, "%s at 9,999 Hz", targets->workload.name);
  bench_record(targets->table, row, &samples, (double)seen.cost.samples);
  bench_record_at_most(targets->table, row, &lost, (double)seen.cost.lost_samples, 0);
  return 0;
}

// `seen` describes a program that writes to its standard output once it is at work.
static int measure_large_program(struct bench *bench, struct bench_table *table, const char *path,
                                 struct observation *seen, const char *const *arguments,
                                 struct error *error) {
  char row[NAME_MAX + 32];
  snprintf(row, sizeof row, "%s, %.0f MB", basename(path), (double)bench_file_size(path) / 1e6);
  seen->target.has_channel = true;
  int result = bench_start(bench, &seen->target, arguments, error);
  if (result == 0)
    result = bench_wait_for_channel(bench, &seen->target, error);
  if (result == -ECHILD) {
    bench_note(table, "Left out, as %s", error->message);
    return 0;
  }
  if (result == 0)
    result = observe(bench, seen, USUAL_HZ, SHORT_RUN, error);
  if (result == 0)
    record_footprint(table, row, &seen->cost, TARGET_LARGE_PROGRAM_MIB);
  return result;
}

static int case_node(struct bench *bench, struct targets *targets, struct error *error) {
  static const char script[] =
      "require('fs').writeSync(1, '.');"
      "for (let i = 0; ; i++) {"
      "  const rows = Array.from({length: 500}, (_, j) => ({id: i * j % 977, name: 'n' + j}));"
      "  JSON.parse(JSON.stringify(rows)).sort((a, b) => a.id - b.id)"
      "    .map(row => row.name.replace(/\\d+/, digits => digits * 2)).join();"
      "}";
  struct bench_path node;
  if (!program_find("node", node.text)) {
    bench_note(targets->table, "node is not installed, and is left out.");
    return 0;
  }
  CLEANUP(observation_free) struct observation seen = {0};
  return measure_large_program(bench, targets->table, node.text, &seen,
                               BENCH_COMMAND(node.text, "-e", script), error);
}

static int case_library(struct bench *bench, struct targets *targets, struct error *error) {
  struct bench_path library;
  if (!large_library_find(&library)) {
    bench_note(targets->table, "No libLLVM is installed, so the 100 MB library is left out.");
    return 0;
  }
  CLEANUP(observation_free)
  struct observation seen = {.target = {.function = large_library_main, .context = library.text}};
  return measure_large_program(bench, targets->table, library.text, &seen,
                               BENCH_COMMAND(library.text), error);
}

static int case_many_cpus(struct bench *bench, struct targets *targets, struct error *error) {
  CLEANUP(observation_free) struct observation seen = {.agent.fake_cpu_count = MANY_CPUS};
  sonde_ProfileRequest request = {
      .hz = USUAL_HZ, .duration_ns = (uint64_t)(bench->seconds * 1e9), .source = "bpf"};
  int result = workload_start(bench, targets, &seen.target, error);
  if (result < 0)
    return result;
  if ((result = bench_agent_start(bench, &seen.agent, NULL, error)) == 0)
    result =
        sonde_watch(bench, &seen.agent, &seen.target, request, &seen.cost, &seen.steady, error);
  if (result == 0)
    bench_record_at_most(targets->table, "an agent that is shown 256 CPUs", &memory,
                         (double)seen.cost.recorder_peak_bytes / MIB, TARGET_MANY_CPUS_MIB);
  else if (result != -EINTR)
    bench_note(targets->table, "256 CPUs are left out, as %s", error->message);
  return result == -EINTR ? result : 0;
}

static int case_switching(struct bench *bench, struct targets *targets, struct error *error) {
  AUTO_TRIAL struct trial trial = {0};
  const struct bench_server *server = &bench_two_switching_threads;
  int result =
      trial_run(bench,
                &(struct trial_settings){server, TRIAL_SONDE, USUAL_HZ, SHORT_RUN * bench->seconds,
                                         bench_slowdown.resolution / 2},
                &trial, error);
  if (result < 0)
    return result;
  bench_record_differences(targets->table, server->name, &bench_slowdown, trial.differences,
                           trial.count);
  bench_set_target(targets->table, server->name, &bench_slowdown, TARGET_SWITCHING_PERCENT);
  return 0;
}

static int case_ten_captures(struct bench *bench, struct targets *targets, struct error *error) {
  return scaling_compare_captures(bench, targets->table, error);
}

static int (*const agent_cases[])(struct bench *, struct targets *, struct error *) = {
    case_idle,    case_usual_rate, case_high_rate, case_node,
    case_library, case_many_cpus,  case_switching, case_ten_captures};

static int run_agent_case(struct bench *bench, size_t index, void *targets, struct error *error) {
  return agent_cases[index](bench, targets, error);
}

static int run(struct bench *bench, struct error *error) {
  struct targets targets = {0};
  int result =
      bench_workload(bench, 10 * LONG_RUN * bench->seconds + 100, &targets.workload, error);
  if (result == 0)
    result = compare_with_perf(bench, &targets, error);
  if (result < 0)
    return result;
  bench_show(bench);
  targets.table = bench_table(bench, "agent", "Targets: the agent, at 999 Hz on two CPUs");
  return bench_rounds(bench, ARRAY_SIZE(agent_cases), run_agent_case, &targets, error);
}

const struct bench_suite targets_suite = {
    "targets", "sonde's stated goals for cost, each as met or missed (takes six minutes)", run};
