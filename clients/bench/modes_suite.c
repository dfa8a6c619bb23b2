// What wall-clock and interrupt profiles cost, beside a CPU profile of the same target.
#include "bench/stats.h"
#include "bench/suite.h"
#include <pthread.h>
#include <stdio.h>

enum {
  IDLE_THREADS = 1000,
  ROUND_TRIPS_PER_SECOND = 50000,
};

static const char *const modes[] = {"none", "cpu", "wall", "interrupt"};

static const struct bench_measure target_time = {"target_ms", "target's time", BENCH_MILLISECONDS},
                                  target_cpu = {"target_cpu_ms", "target's CPU",
                                                BENCH_MILLISECONDS},
                                  agent_cpu = {"agent_cpu_ms", "agent's CPU", BENCH_MILLISECONDS},
                                  samples = {"samples", "samples", BENCH_COUNT},
                                  stream = {"stream_bytes", "stream", BENCH_BYTES};

struct scene {
  struct bench_table *table;
  const char *const *arguments;
  int (*function)(void *context);
  struct bench_agent *agent;
};

static int there[2], back[2];

static void *echo(void *unused) {
  for (char byte; read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1;)
    continue;
  return unused;
}

// On one CPU, so that its speed does not hang on where the scheduler puts the threads.
static int switch_often(void *bench) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET((size_t)sched_getcpu(), &cpus);
  pthread_t thread;
  if (sched_setaffinity(0, sizeof cpus, &cpus) || pipe(there) || pipe(back) ||
      pthread_create(&thread, NULL, echo, NULL))
    return EXIT_FAILURE;
  char byte = 0;
  for (long left = (long)(((struct bench *)bench)->seconds * ROUND_TRIPS_PER_SECOND); left--;)
    if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
      return EXIT_FAILURE;
  return EXIT_SUCCESS;
}

static void *wait_for_ever(void *unused) {
  pause();
  return unused;
}

static int stay_idle(void *bench) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, (size_t)PTHREAD_STACK_MIN);
  pthread_t thread;
  for (int i = 0; i < IDLE_THREADS; i++)
    if (pthread_create(&thread, &attributes, wait_for_ever, NULL))
      return EXIT_FAILURE;
  return usleep((useconds_t)(((struct bench *)bench)->seconds * 0.3e6)) < 0;
}

static int record_stats(const struct scene *scene, const char *mode, const char *path,
                        struct error *error) {
  AUTO_BENCH_STATS json_object *stats = NULL;
  int result = bench_stats_read(path, &stats, error);
  if (result < 0)
    return result;
  bench_record(scene->table, mode, &agent_cpu,
               (double)bench_stats_number(stats, "agent_cpu_ns") / 1e6);
  bench_record(scene->table, mode, &samples, (double)bench_stats_number(stats, "samples"));
  bench_record(scene->table, mode, &stream, (double)bench_stats_number(stats, "stream_bytes"));
  return 0;
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  const struct scene *scene = context;
  const char *mode = modes[index];
  struct bench_path profile = bench_path(bench, "out.folded"),
                    stats = bench_path(bench, "out.json");
  AUTO_BENCH_PROCESS struct bench_process target = {
      .is_held = true, .function = scene->function, .context = bench};
  AUTO_BENCH_PROCESS struct bench_process recorder = {0};
  int result = bench_start(bench, &target, scene->arguments, error);
  if (result == 0 && index) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d", target.pid);
    result = bench_start(bench, &recorder,
                         BENCH_COMMAND(bench->sonde, "-H", scene->agent->address, "record",
                                       "--mode", mode, "--no-inline", "-o", profile.text, "--stats",
                                       stats.text, "-p", pid),
                         error);
    if (result == 0 && bench_wait_for_log(bench, &recorder, "sampling ", error) < 0) {
      bench_note(scene->table, "--mode %s was not measured: %s", mode, error->message);
      return bench_sleep(bench, 0, error);
    }
  }
  if (result < 0)
    return result;
  bench_release(&target);
  if ((result = bench_wait(bench, &target, error)) < 0)
    return result;
  bench_record(scene->table, mode, &target_time, (double)target.wall_ns / 1e6);
  bench_record(scene->table, mode, &target_cpu, (double)target.cpu_ns / 1e6);
  if (!index || (result = bench_wait(bench, &recorder, error)) < 0)
    return result;
  return record_stats(scene, mode, stats.text, error);
}

static int run(struct bench *bench, struct error *error) {
  AUTO_BENCH_AGENT struct bench_agent agent = {0};
  struct bench_workload workload;
  int result = bench_workload(bench, bench->seconds * 0.4, &workload, error);
  if (result < 0 || (result = bench_agent_start(bench, &agent, NULL, error)) < 0)
    return result;
  struct scene scenes[] = {
      {bench_table(bench, "modes_computing", "Each mode at 999 Hz, on %s", workload.name),
       workload.arguments, NULL, &agent},
      {bench_table(bench, "modes_switching",
                   "Each mode, on two threads that do nothing but switch"),
       BENCH_COMMAND("the switching threads"), switch_often, &agent},
      {bench_table(bench, "modes_idle", "Each mode, on %d threads that start and then wait",
                   IDLE_THREADS),
       BENCH_COMMAND("the idle threads"), stay_idle, &agent},
  };
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(scenes); i++)
    result = bench_rounds(bench, ARRAY_SIZE(modes), run_case, &scenes[i], error);
  return result;
}

const struct bench_suite modes_suite = {
    .name = "modes",
    .summary = "wall-clock and interrupt profiles, beside CPU profiles",
    .run = run,
};
