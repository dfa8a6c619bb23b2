// How fast a gator driver's data reaches the client, and at what cost.
#include "bench/stats.h"
#include "bench/suite.h"
#include <stdio.h>

static const struct bench_measure throughput = {"throughput_mib_per_second", "throughput",
                                                BENCH_MIB_PER_SECOND},
                                  total_cpu = {"cpu_seconds_per_gib", "CPU for each GiB",
                                               BENCH_SECONDS},
                                  stall = {"longest_stall_ms", "longest stall", BENCH_MILLISECONDS};

static int run_case(struct bench *bench, size_t index UNUSED, void *table, struct error *error) {
  static const char row[] = "streamed";
  char duration[32];
  snprintf(duration, sizeof duration, "%f", bench->seconds);
  struct bench_path path = bench_path(bench, "stats.json");
  AUTO_BENCH_PROCESS struct bench_process process = {0};
  int result = bench_run(bench, &process,
                         BENCH_COMMAND(bench->sonde, "gator", "--duration", duration, "-o",
                                       "/dev/null", "--stats", path.text),
                         error);
  AUTO_BENCH_STATS json_object *stats = NULL;
  if (result < 0 || (result = bench_stats_read(path.text, &stats, error)) < 0)
    return result;
  double mib = (double)bench_stats_number(stats, "bytes") / MIB;
  bench_record(table, row, &throughput,
               mib / ((double)bench_stats_number(stats, "duration_ns") / 1e9));
  bench_record(table, row, &total_cpu, (double)process.cpu_ns / 1e9 / (mib / KIB));
  bench_record(table, row, &stall, (double)bench_stats_number(stats, "longest_stall_ns") / 1e6);
  return 0;
}

static int run(struct bench *bench, struct error *error) {
  struct bench_table *table = bench_table(bench, "gator", "Reading a gator driver");
  const char *root = getenv("SONDE_GATOR_ROOT");
  root = root && root[0] ? root : "/dev/gator";
  char version[PATH_MAX];
  snprintf(version, sizeof version, "%s/version", root);
  if (access(version, R_OK) < 0) {
    bench_note(table,
               "Not measured: there is no driver at %s; SONDE_GATOR_ROOT names another place.",
               root);
    return 0;
  }
  bench_note(table, "The CPU is that of the client, the agent and its helpers. The throughput is "
                    "no higher than what the driver produces.");
  return bench_rounds(bench, 1, run_case, table, error);
}

const struct bench_suite gator_suite = {"gator", "throughput from a gator driver, if there is one",
                                        run};
