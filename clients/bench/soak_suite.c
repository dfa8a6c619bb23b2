// Recorders on a cgroup that compiles, runs and deletes new programs without end.
#include "bench/recorder_run.h"

#include "base/clock.h"
#include "base/sibling.h"
#include "base/text.h"
#include <errno.h>
#include <mntent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum {
  SOAK_S = 1200,
  READINGS = 600,
  // Each figure is the highest of its part, as segments and processes come and go.
  PARTS = 4,
  REMOVE_ATTEMPTS = 200,
};

// Every program is new, and is deleted once the next has run.
static const char churn[] =
    "echo $$ >\"$1/cgroup.procs\" && cd \"$2\" || exit 1\n"
    "export TMPDIR=$2\n"
    "n=0\n"
    "while n=$((n + 1)); do\n"
    "  printf '#include <math.h>\\n#include <stdio.h>\\n#include <stdlib.h>\\n"
    "__attribute__((noinline)) double work_%d(void) { double x = 0; char text[32];\\n"
    "for (int i = 0; i < 100000; i++) { sprintf(text, \"%%d\", i); x += sqrt(atof(text)); }\\n"
    "return x; }\\nint main(void) { return work_%d() < 0; }\\n' $n $n >p$n.c\n"
    "  cc -O2 -o p$n p$n.c -lm && ./p$n && rm -f p$((n - 1)) p$n.c && echo >>count || exit 1\n"
    "done\n";

static const struct variant {
  const char *name, *state_size;
  uint32_t hz, memory_mib;
} variants[] = {
    {"19 Hz in 12 MiB", NULL, 19, 12},
    {"199 Hz in 12 MiB, 48 MiB stored", "48M", 199, 12},
};

struct watch {
  struct recorder_run run;
  uint64_t memory_bytes[PARTS], descriptors[PARTS], start_cpu_ns;
};

static const struct bench_measure memory_parts[PARTS] =
    {
        {"memory_1_mib", "memory, 1st quarter", BENCH_MIB},
        {"memory_2_mib", "memory, 2nd quarter", BENCH_MIB},
        {"memory_3_mib", "memory, 3rd quarter", BENCH_MIB},
        {"memory_4_mib", "memory, 4th quarter", BENCH_MIB},
},
                                  descriptor_parts[PARTS] = {
                                      {"descriptors_1", "descriptors, 1st quarter", BENCH_COUNT},
                                      {"descriptors_2", "descriptors, 2nd quarter", BENCH_COUNT},
                                      {"descriptors_3", "descriptors, 3rd quarter", BENCH_COUNT},
                                      {"descriptors_4", "descriptors, 4th quarter", BENCH_COUNT},
};
static const struct bench_measure cpu = {"cpu_percent", "CPU of one core", BENCH_PERCENT},
                                  bytes = {"bytes_per_sample", "history a sample", BENCH_BYTES},
                                  stored = {"stored_mib", "stored", BENCH_MIB},
                                  lost = {"lost", "lost", BENCH_COUNT},
                                  whole = {"whole_percent", "whole", BENCH_PERCENT},
                                  unreadable = {"unreadable_modules", "modules with no names",
                                                BENCH_COUNT};

static int cgroup_make(char *path, size_t path_size, struct error *error) {
  path[0] = 0;
  FILE *mounts = setmntent("/proc/self/mounts", "re");
  for (const struct mntent *entry; mounts && !path[0] && (entry = getmntent(mounts));)
    if (strcmp(entry->mnt_type, "cgroup2") == 0)
      snprintf(path, path_size, "%s/sonde-bench-%d", entry->mnt_dir, getpid());
  if (mounts)
    endmntent(mounts);
  return mkdir(path, 0755) < 0 ? ERROR(error, -errno, "a cgroup cannot be made (%m); run as root")
                               : 0;
}

// The last of its processes take a moment to go.
static void cgroup_remove(const char *path) {
  for (int i = 0; i < REMOVE_ATTEMPTS && rmdir(path) < 0 && errno == EBUSY; i++)
    usleep(10000);
}

static int watch_report(struct bench_table *table, const struct variant *variant,
                        struct watch *watch, uint64_t elapsed_ns, struct error *error) {
  const char *row = variant->name;
  double share =
      (double)(recorder_run_cpu_ns(&watch->run) - watch->start_cpu_ns) / (double)elapsed_ns;
  sonde_Recorder recorder;
  struct dumped dumped;
  int result = recorder_run_describe(&watch->run, &recorder, error);
  if (result < 0 || (result = recorder_run_dump(&watch->run, 0, 0, &dumped, error)) < 0)
    return result;
  for (size_t i = 0; i < PARTS; i++)
    bench_record_at_most(table, row, &memory_parts[i], (double)watch->memory_bytes[i] / MIB,
                         variant->memory_mib);
  for (size_t i = 0; i < PARTS; i++)
    bench_record(table, row, &descriptor_parts[i], (double)watch->descriptors[i]);
  bench_record_at_most(table, row, &cpu, 100 * share, 1);
  bench_record(table, row, &bytes, (double)recorder.history_bytes / (double)recorder.samples);
  if (variant->state_size)
    bench_record(table, row, &stored, (double)recorder.stored_bytes / MIB);
  bench_record(table, row, &lost, (double)recorder.lost);
  bench_record(table, row, &whole, dumped.whole_percent);
  bench_record(table, row, &unreadable, (double)dumped.unreadable_modules);
  return 0;
}

static int soak(struct bench *bench, struct bench_table *table, const char *cgroup,
                struct watch *watches, struct error *error) {
  int result = 0;
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(variants); i++) {
    struct recorder_run *run = &watches[i].run;
    run->settings = (sonde_RecorderStart){.hz = variants[i].hz,
                                          .memory_budget_bytes = variants[i].memory_mib * MIB};
    TEXT_COPY(run->settings.target.cgroup, cgroup);
    run->state_size = variants[i].state_size;
    result = recorder_run_start(bench, run, error);
    watches[i].start_cpu_ns = recorder_run_cpu_ns(run);
  }
  AUTO_BENCH_PROCESS struct bench_process compiler = {0};
  if (result == 0)
    result = bench_start(bench, &compiler,
                         BENCH_COMMAND("sh", "-c", churn, "sh", cgroup, bench->scratch), error);
  uint64_t start_ns = clock_now_ns();
  for (unsigned reading = 0; result == 0 && reading < READINGS; reading++) {
    bench_progress(bench, "%u%%", reading * 100 / READINGS);
    result = bench_sleep(bench, SOAK_S * bench->seconds / READINGS, error);
    for (struct watch *watch = watches; watch < watches + ARRAY_SIZE(variants); watch++) {
      size_t part = reading * PARTS / READINGS;
      uint64_t memory_bytes = recorder_run_memory_bytes(&watch->run),
               descriptors = recorder_run_descriptors(&watch->run);
      watch->memory_bytes[part] = MAX(watch->memory_bytes[part], memory_bytes);
      watch->descriptors[part] = MAX(watch->descriptors[part], descriptors);
    }
  }
  uint64_t elapsed_ns = clock_now_ns() - start_ns;
  if (result == 0)
    result = bench_stop(bench, &compiler, SIGKILL, error);
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(variants); i++)
    result = watch_report(table, &variants[i], &watches[i], elapsed_ns, error);
  bench_note(table, "%llu programs were compiled, run and deleted.",
             (unsigned long long)bench_file_size(bench_path(bench, "count").text));
  return result;
}

static int run(struct bench *bench, struct error *error) {
  struct bench_table *table =
      bench_table(bench, "soak", "Recorders on %g minutes of constant compiles, in one run",
                  SOAK_S * bench->seconds / 60);
  char cgroup[PATH_MAX];
  bool has_compiler = program_is_installed("cc");
  if (!has_compiler || cgroup_make(cgroup, sizeof cgroup, error) < 0) {
    bench_note(table, "Not measured: %s.", has_compiler ? error->message : "there is no cc");
    return 0;
  }
  struct watch watches[ARRAY_SIZE(variants)] = {0};
  int result = soak(bench, table, cgroup, watches, error);
  for (size_t i = 0; i < ARRAY_SIZE(variants); i++)
    recorder_run_free(&watches[i].run);
  cgroup_remove(cgroup);
  return result;
}

const struct bench_suite soak_suite = {
    .name = "soak",
    .summary = "recorders on 20 minutes of constant compiles; not part of all",
    .run = run,
    .is_long = true,
};
