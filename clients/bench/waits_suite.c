// What following waits costs a target, beside perf and bpftrace, and what a recorder of them costs.
#include "bench/recorder_run.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/sibling.h"
#include "bench/servers.h"
#include "recorder/history.h"
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>

enum {
  SLICES = 9,
  LAPS_A_SECOND = 100000,
  REQUESTS_A_SECOND = 50000,
  SERVICE_THREADS = 200,
  SERVICE_SWITCHES_HZ = 10000,
  SERVICE_STACK_BYTES = 256 * KIB,
  SPIKE_MS = 30,
  SPIKES_A_SECOND = 20,
  SETTLING_S = 2,
  COST_S = 5,
};

static const struct bench_measure cpu_slowdown = {"cpu_percent", "more CPU time", BENCH_PERCENT},
                                  slowdown = {"slowdown_percent", "slowdown", BENCH_PERCENT},
                                  agent_cpu = {"agent_percent", "agent's CPU, of one core",
                                               BENCH_PERCENT},
                                  added_cpu = {"added_percent", "added to the service's",
                                               BENCH_PERCENT},
                                  history_rate = {"bytes_per_second", "history a second",
                                                  BENCH_BYTES},
                                  missed = {"missed", "spikes missed", BENCH_COUNT},
                                  misled = {"wrong_wakers", "wrong wakers", BENCH_COUNT};

enum tool {
  TOOL_SONDE,
  TOOL_SONDE_PERF,
  TOOL_PERF,
  TOOL_BPFTRACE,
  TOOL_COUNT
};

static const char *const tool_names[] = {"sonde", "sonde --source perf", "perf sched record",
                                         "bpftrace"};

// The same job: each wait of 10 ms, with its stack and its waker's.
#define BPFTRACE_SCRIPT                                                                            \
  "tracepoint:sched:sched_switch /pid == $1/ { @since[tid] = nsecs; @stack[tid] = ustack; }"       \
  "tracepoint:sched:sched_waking /@since[args->pid]/ { $ns = nsecs - @since[args->pid];"           \
  " if ($ns > 10000000 && pid == $1) {"                                                            \
  " printf(\"%d %lu %s %s\\n\", args->pid, $ns, @stack[args->pid], ustack); }"                     \
  " delete(@since[args->pid]); }"                                                                  \
  "interval:ms:100 /!@ready/ { @ready = 1; printf(\"ready\\n\"); }"

static int tool_attach(struct bench *bench, enum tool tool, pid_t target,
                       struct bench_process *process, struct error *error) {
  char pid[16];
  snprintf(pid, sizeof pid, "%d", target);
  struct bench_path out = bench_path(bench, tool == TOOL_PERF ? "perf.data" : "out.sonde");
  bench_remove(bench, "perf.data");
  process->has_channel = tool >= TOOL_PERF;
  int result = bench_start(
      bench, process,
      tool == TOOL_BPFTRACE
          ? BENCH_COMMAND("bpftrace", "-q", "-B", "line", "-e", BPFTRACE_SCRIPT, pid)
      : tool == TOOL_PERF
          ? BENCH_COMMAND("perf", "sched", "record", "-p", pid, "-o", out.text, "--no-buildid",
                          "--no-bpf-event", "--control=fd:0,1")
          : BENCH_COMMAND(bench->sonde, "record", "--mode=wall", "-p", pid, "-o", out.text,
                          tool == TOOL_SONDE ? "--source=bpf" : "--source=perf"),
      error);
  if (result < 0 || tool < TOOL_PERF)
    return result ?: bench_wait_for_log(bench, process, "sampling ", error);
  if (tool == TOOL_PERF)
    file_write_all(process->channel_fd, "ping\n", strlen("ping\n"));
  char answer[64];
  if ((result = bench_wait_for_channel(bench, process, error)) == 0 &&
      read(process->channel_fd, answer, sizeof answer) <= 0)
    return bench_wait(bench, process, error) ?: ERROR(error, -ECHILD, "it ended at once");
  return result;
}

struct scene {
  struct bench_table *table;
  struct bench_process target;
  int (*work)(struct bench *bench, struct scene *scene, struct error *error);
  double goal_percent;
};

static int switch_on_one_cpu(void *server) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET((size_t)sched_getcpu(), &cpus);
  return sched_setaffinity(0, sizeof cpus, &cpus) ? EXIT_FAILURE : switcher_main(server);
}

static int await_answer(struct bench *bench, struct bench_process *process, struct error *error) {
  char answer[64];
  return bench_wait_for_channel(bench, process, error)
             ?: read(process->channel_fd, answer, sizeof answer) > 0
                ? 0
                : ERROR(error, -ECHILD, "the target has ended");
}

static int switch_threads(struct bench *bench, struct scene *scene, struct error *error) {
  dprintf(scene->target.channel_fd, "%.0f\n", bench->seconds * LAPS_A_SECOND / SLICES + 1);
  return await_answer(bench, &scene->target, error);
}

static int ask_redis(struct bench *bench, struct scene *scene UNUSED, struct error *error) {
  char count[24];
  snprintf(count, sizeof count, "%.0f", bench->seconds * REQUESTS_A_SECOND / SLICES + 1);
  AUTO_BENCH_PROCESS struct bench_process client = {0};
  struct bench_path socket = bench_path(bench, "redis.sock");
  return bench_run(
      bench, &client,
      BENCH_COMMAND("redis-benchmark", "-q", "-s", socket.text, "-t", "get,set", "-n", count),
      error);
}

struct pace {
  double wall_ns, cpu_ns; // medians of the slices
};

static int pace_measure(struct bench *bench, struct scene *scene, struct pace *pace,
                        struct error *error) {
  double wall_ns[SLICES], cpu_ns[SLICES];
  for (size_t i = 0; i < SLICES; i++) {
    uint64_t start_ns = clock_now_ns(), start_cpu_ns = bench_cpu_ns(scene->target.pid);
    int result = scene->work(bench, scene, error);
    if (result < 0)
      return result;
    wall_ns[i] = (double)(clock_now_ns() - start_ns);
    cpu_ns[i] = (double)(bench_cpu_ns(scene->target.pid) - start_cpu_ns);
  }
  *pace = (struct pace){bench_summarize(wall_ns, SLICES).median,
                        bench_summarize(cpu_ns, SLICES).median};
  return 0;
}

// Each tool has its own baseline, from just before and just after it.
static int run_tool(struct bench *bench, size_t tool, void *context, struct error *error) {
  struct scene *scene = context;
  const char *name = tool_names[tool];
  if (tool >= TOOL_PERF && !program_is_installed(tool == TOOL_PERF ? "perf" : name)) {
    bench_note(scene->table, "%s is not installed.", tool == TOOL_PERF ? "perf" : name);
    return 0;
  }
  struct pace before, during, after;
  AUTO_BENCH_PROCESS struct bench_process process = {0};
  int result = pace_measure(bench, scene, &before, error);
  if (result == 0 && tool_attach(bench, (enum tool)tool, scene->target.pid, &process, error) < 0) {
    bench_note(scene->table, "%s was not measured: %s", name, error->message);
    return bench_sleep(bench, 0, error);
  }
  if (result < 0 || (result = pace_measure(bench, scene, &during, error)) < 0 ||
      (result = bench_stop(bench, &process, SIGINT, error)) < 0 ||
      (result = pace_measure(bench, scene, &after, error)) < 0)
    return result;
  bench_record(scene->table, name, &slowdown,
               200 * during.wall_ns / (before.wall_ns + after.wall_ns) - 100);
  bench_record(scene->table, name, &cpu_slowdown,
               200 * during.cpu_ns / (before.cpu_ns + after.cpu_ns) - 100);
  if (tool == TOOL_SONDE)
    bench_set_target(scene->table, name, &slowdown, scene->goal_percent);
  return 0;
}

static int run_switching(struct bench *bench, struct error *error) {
  struct scene scene = {
      bench_table(bench, "waits_switching", "Wall mode, on two threads that only switch"),
      {.has_channel = true,
       .function = switch_on_one_cpu,
       .context = (void *)&bench_two_switching_threads},
      switch_threads,
      20};
  int result = bench_start(bench, &scene.target, BENCH_COMMAND("the switching threads"), error)
                   ?: await_answer(bench, &scene.target, error) ?: bench_rounds(bench, TOOL_COUNT, run_tool, &scene, error);
  bench_process_free(&scene.target);
  return result;
}

static int run_redis(struct bench *bench, struct error *error) {
  struct scene scene = {
      bench_table(bench, "waits_redis", "Wall mode, on redis under its benchmark"),
      .work = ask_redis, 3};
  if (!program_is_installed("redis-server") || !program_is_installed("redis-benchmark")) {
    bench_note(scene.table, "redis is not installed.");
    return 0;
  }
  struct bench_path socket = bench_path(bench, "redis.sock");
  int result = bench_start(bench, &scene.target,
                           BENCH_COMMAND("redis-server", "--port", "0", "--unixsocket", socket.text, "--save", "",
                                         "--dir", bench->scratch, "--logfile", "/dev/stderr"), error)
                   ?: bench_wait_for_log(bench, &scene.target, "eady to accept", error)
                   ?: bench_rounds(bench, TOOL_COUNT, run_tool, &scene, error);
  bench_process_free(&scene.target);
  return result;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t is_held, was_taken;

static void *worker_main(void *unused) {
  for (;;)
    usleep(SERVICE_THREADS * (1000000 / SERVICE_SWITCHES_HZ));
  return unused;
}

static void *victim_main(void *unused) {
  prctl(PR_SET_NAME, "victim");
  while (sem_wait(&is_held) == 0) {
    pthread_mutex_lock(&lock);
    pthread_mutex_unlock(&lock);
    sem_post(&was_taken);
  }
  return unused;
}

// Every wait of its workers is a long one. For each byte of input it holds a lock too long.
static int service_main(void *unused UNUSED) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, SERVICE_STACK_BYTES);
  sem_init(&is_held, 0, 0);
  sem_init(&was_taken, 0, 0);
  pthread_t thread;
  for (int i = 0; i <= SERVICE_THREADS; i++) {
    if (pthread_create(&thread, &attributes, i ? worker_main : victim_main, NULL))
      return EXIT_FAILURE;
    usleep(1000000 / SERVICE_SWITCHES_HZ);
  }
  prctl(PR_SET_NAME, "holder");
  for (char byte = 0; write(STDOUT_FILENO, &byte, 1) == 1 && read(STDIN_FILENO, &byte, 1) == 1;) {
    pthread_mutex_lock(&lock);
    sem_post(&is_held);
    usleep(SPIKE_MS * 1000);
    pthread_mutex_unlock(&lock);
    sem_wait(&was_taken);
  }
  return EXIT_SUCCESS;
}

// On a busy machine the victim may spend a spike runnable, and then has no waker.
static int count_spikes(struct bench *bench, struct bench_table *table, struct recorder_run *run,
                        struct bench_process *service, struct error *error) {
  size_t count = (size_t)(bench->seconds * SPIKES_A_SECOND) + 1, found = 0, wrong = 0;
  AUTO_FREE uint64_t *asked_unix_ns = calloc(count + 1, sizeof *asked_unix_ns);
  int result = asked_unix_ns ? 0 : ERROR(error, -ENOMEM, "out of memory");
  for (size_t i = 0; result == 0 && i <= count; i++) {
    asked_unix_ns[i] = clock_read_ns(CLOCK_REALTIME);
    if (i < count && file_write_all(service->channel_fd, "", 1) == 0)
      result = await_answer(bench, service, error);
  }
  CLEANUP(history_free) struct history history = {0};
  if (result < 0 ||
      (result = history_fetch(run->agent.client,
                              &(struct history_request){{.from_unix_ns = asked_unix_ns[0]},
                                                        .times = PROFILE_TIMES_EXACT},
                              &history, error)) < 0)
    return result;
  const struct wait_table *waits = profile_waits(history.profile);
  for (size_t i = 0; i < count; i++) {
    bool is_found = false;
    for (const struct profile_wait *wait = waits->rows; wait < waits->rows + waits->count; wait++) {
      if (wait->start_unix_ns < asked_unix_ns[i] || profile_wait_end(wait) > asked_unix_ns[i + 1] ||
          strcmp(profile_thread(history.profile, wait->thread)->comm, "victim") != 0)
        continue;
      is_found = true;
      wrong += wait->state != sonde_ThreadState_THREAD_RUNNABLE &&
               (wait->waker_thread == PROFILE_NONE ||
                strcmp(profile_thread(history.profile, wait->waker_thread)->comm, "holder") != 0);
    }
    found += is_found;
  }
  bench_record_at_most(table, "planted", &missed, (double)(count - found), 0);
  bench_record_at_most(table, "planted", &misled, (double)wrong, 0);
  return 0;
}

struct usage {
  double service_percent, agent_percent;
};

// `run` may be NULL.
static int usage_measure(struct bench *bench, pid_t service, const struct recorder_run *run,
                         double seconds, struct usage *usage, struct error *error) {
  uint64_t start_ns = clock_now_ns(), service_ns = bench_cpu_ns(service);
  uint64_t agent_ns = run ? recorder_run_cpu_ns(run) : 0;
  int result = bench_sleep(bench, seconds, error);
  double percent_ns = (double)(clock_now_ns() - start_ns) / 100;
  *usage =
      (struct usage){(double)(bench_cpu_ns(service) - service_ns) / percent_ns,
                     run ? (double)(int64_t)(recorder_run_cpu_ns(run) - agent_ns) / percent_ns : 0};
  return result;
}

static int run_recorder(struct bench *bench, size_t index UNUSED, void *table,
                        struct error *error) {
  AUTO_BENCH_PROCESS struct bench_process service = {.has_channel = true, .function = service_main};
  CLEANUP(recorder_run_free) struct recorder_run run = {{.wall_clock = true}};
  struct usage alone = {0}, recorded = {0};
  sonde_Recorder first = {0}, last = {0};
  int result = bench_start(bench, &service, BENCH_COMMAND("the service"), error)
                   ?: await_answer(bench, &service, error)
                   ?: usage_measure(bench, service.pid, NULL, SETTLING_S * bench->seconds, &alone, error);
  run.settings.target.pids[run.settings.target.pids_count++] = (uint32_t)service.pid;
  if (result == 0 && recorder_run_start(bench, &run, error) < 0) {
    bench_note(table, "The recorder was not measured: %s", error->message);
    return bench_sleep(bench, 0, error);
  }
  result = result ?: bench_sleep(bench, SETTLING_S * bench->seconds, error)
               ?: recorder_run_describe(&run, &first, error)
               ?: usage_measure(bench, service.pid, &run, COST_S * bench->seconds, &recorded, error)
               ?: recorder_run_describe(&run, &last, error);
  if (result < 0)
    return result;
  bench_record_at_most(table, "defaults", &agent_cpu, recorded.agent_percent, 0.5);
  bench_record(table, "defaults", &added_cpu, recorded.service_percent - alone.service_percent);
  bench_record(table, "defaults", &history_rate,
               (double)(last.history_bytes - first.history_bytes) / (COST_S * bench->seconds));
  if (!last.has_wakers)
    bench_note(table, "Without the BPF source there are no wakers to check.");
  return last.has_wakers ? count_spikes(bench, table, &run, &service, error) : 0;
}

static int run(struct bench *bench, struct error *error) {
  int result = run_switching(bench, error);
  if (result < 0 || (result = run_redis(bench, error)) < 0)
    return result;
  struct bench_table *table =
      bench_table(bench, "waits_recorder",
                  "A recorder in wall mode, on %d threads that switch %d times a second",
                  SERVICE_THREADS, SERVICE_SWITCHES_HZ);
  return bench_rounds(bench, 1, run_recorder, table, error);
}

const struct bench_suite waits_suite = {
    .name = "waits",
    .summary = "following waits and wakers, beside perf sched and bpftrace",
    .run = run,
};
