// How much memory mode slows three programs that allocate all the time, beside heaptrack.
#include "base/file.h"
#include "bench/servers.h"
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

enum {
  ROWS_PER_SECOND = 1500000,
  REQUESTS_PER_SECOND = 1000000,
  MOST_ARGUMENTS = 16,
  PEER_ARGUMENTS = 4,
  SOCKET_TRIES = 2000,
};

// Each has two, which differ only in their files.
struct workload {
  const char *name;
  const char *target[MOST_ARGUMENTS];
  // For a server, which is timed while this runs, and then told to exit.
  const char *client[MOST_ARGUMENTS], *socket;
};

struct course {
  struct workload workloads[3][2];
  size_t count;
  struct bench_table *table;
};

// A workload, while it runs.
struct job {
  struct bench_process target, client;
};

static const struct bench_measure plain = {"plain_s", "alone", BENCH_SECONDS},
                                  slowdown = {"slowdown_percent", "slowdown", BENCH_PERCENT},
                                  peer = {"heaptrack_slowdown_percent", "heaptrack's",
                                          BENCH_PERCENT},
                                  ratio = {"over_heaptrack", "over heaptrack's", BENCH_RATIO};

static bool is_installed(const char *program) {
  return bench_server_is_installed(&(struct bench_server){.arguments = {program}});
}

static int attach(struct bench *bench, struct bench_process *sonde, pid_t pid,
                  struct error *error) {
  char number[16];
  snprintf(number, sizeof number, "%d", pid);
  struct bench_path output = bench_path(bench, "memory.pb.gz");
  return bench_start(bench, sonde,
                     BENCH_COMMAND(bench->sonde, "record", "--mode", "memory", "-p", number, "-o",
                                   output.text),
                     error)
             ?: bench_wait_for_log(bench, sonde, "sampling ", error);
}

static void job_free(struct job *job) {
  bench_process_free(&job->client);
  bench_process_free(&job->target);
}

static int job_release(struct bench *bench, struct job *job, const struct workload *workload,
                       struct error *error) {
  bench_release(&job->target);
  if (!workload->socket)
    return 0;
  int result = 0;
  for (int i = 0; result == 0 && i < SOCKET_TRIES && access(workload->socket, F_OK) < 0; i++)
    result = bench_sleep(bench, 0.01, error);
  return result ?: bench_start(bench, &job->client, workload->client, error);
}

static int job_wait(struct bench *bench, struct job *job, const struct workload *workload,
                    struct error *error) {
  AUTO_BENCH_PROCESS struct bench_process ender = {0};
  int result = workload->socket
                   ? bench_wait(bench, &job->client, error)
                         ?: bench_run(bench, &ender,
                                      BENCH_COMMAND("redis-cli", "-s", workload->socket, "shutdown",
                                                    "nosave"),
                                      error)
                   : 0;
  return result ?: bench_wait(bench, &job->target, error);
}

static int time_alone(struct bench *bench, const struct workload *workload, bool has_heaptrack,
                      double *wall_ns, struct error *error) {
  struct bench_path output = bench_path(bench, "heaptrack");
  // At its best: it names nothing while the target runs.
  const char *arguments[MOST_ARGUMENTS + PEER_ARGUMENTS] = {"heaptrack", "--raw", "-o",
                                                            output.text};
  memcpy(arguments + PEER_ARGUMENTS, workload->target, sizeof workload->target);
  CLEANUP(job_free) struct job job = {{.is_held = true}};
  int result = bench_start_loaded(bench, &job.target, arguments + (has_heaptrack ? 0 : PEER_ARGUMENTS), error)
                   ?: job_release(bench, &job, workload, error)
                   ?: job_wait(bench, &job, workload, error);
  *wall_ns = (double)(workload->socket ? job.client.wall_ns : job.target.wall_ns);
  return result;
}

// Whole runs differ by more than 5% on a shared machine. Twins that take turns on one CPU do not.
static int time_twins(struct bench *bench, const struct workload twins[2], double *share,
                      struct error *error) {
  CLEANUP(job_free) struct job probed = {{.is_held = true}}, twin = {{.is_held = true}};
  AUTO_BENCH_PROCESS struct bench_process sonde = {0};
  int result = bench_start_loaded(bench, &probed.target, twins[0].target, error)
                   ?: bench_start_loaded(bench, &twin.target, twins[1].target, error)
                   ?: attach(bench, &sonde, probed.target.pid, error);
  if (result < 0)
    return result;
  cpu_set_t cpus = {0};
  CPU_SET((size_t)MAX(sched_getcpu(), 0), &cpus);
  sched_setaffinity(probed.target.pid, sizeof cpus, &cpus);
  sched_setaffinity(twin.target.pid, sizeof cpus, &cpus);
  result = job_release(bench, &probed, &twins[0], error)
               ?: job_release(bench, &twin, &twins[1], error)
               ?: job_wait(bench, &probed, &twins[0], error)
               ?: job_wait(bench, &twin, &twins[1], error)
               ?: bench_wait(bench, &sonde, error);
  *share = (double)probed.target.cpu_ns / (double)MAX(twin.target.cpu_ns, 1U) - 1;
  return result;
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct course *course = context;
  const struct workload *workload = course->workloads[index];
  double ours = 0, plain_ns = 0, peer_ns = 0;
  int result = time_twins(bench, workload, &ours, error)
                   ?: time_alone(bench, workload, false, &plain_ns, error);
  if (result == 0 && is_installed("heaptrack"))
    result = time_alone(bench, workload, true, &peer_ns, error);
  if (result == -ECHILD)
    bench_note(course->table, "Left out: %s, as %s", workload->name, error->message);
  if (result < 0)
    return result == -ECHILD ? 0 : result;
  bench_record(course->table, workload->name, &plain, plain_ns / 1e9);
  bench_record(course->table, workload->name, &slowdown, 100 * ours);
  if (peer_ns > 0) {
    bench_record(course->table, workload->name, &peer, 100 * (peer_ns / plain_ns - 1));
    bench_record(course->table, workload->name, &ratio, ours / (peer_ns / plain_ns - 1));
  }
  return 0;
}

// heaptrack follows no child, so the compiler proper is run without its driver.
static int prepare_compile(struct bench *bench, const char *unit, struct bench_path *compiler,
                           struct error *error) {
  static const char text[] = "#include <regex>\n"
                             "bool has(const char *text, const char *pattern) {\n"
                             "  return std::regex_search(text, std::regex(pattern));\n"
                             "}\n";
  struct bench_path source = bench_path(bench, "has.cc"), answer = bench_path(bench, "compiler");
  AUTO_CLOSE int fd = open(source.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  if (fd < 0 || file_write_all(fd, text, strlen(text)) < 0)
    return ERROR(error, -EIO, "cannot write %s: %m", source.text);
  AUTO_BENCH_PROCESS struct bench_process expand = {0}, ask = {.output_path = answer.text};
  int result =
      bench_run(bench, &expand, BENCH_COMMAND("g++", "-E", source.text, "-o", unit), error)
          ?: bench_run(bench, &ask, BENCH_COMMAND("g++", "-print-prog-name=cc1plus"), error);
  if (result == 0 && file_read_text(compiler->text, sizeof compiler->text, "%s", answer.text) <= 0)
    return ERROR(error, -ENOENT, "g++ does not say where its compiler is");
  compiler->text[strcspn(compiler->text, "\n")] = '\0';
  return result;
}

static struct workload redis_on(const char *socket, const char *requests) {
  return (struct workload){"redis",
                           {"redis-server", "--port", "0", "--save", "", "--unixsocket", socket},
                           {"redis-benchmark", "-s", socket, "-q", "-t", "set", "-P", "32", "-r",
                            "1000000", "-n", requests},
                           socket};
}

static void add_if_installed(struct course *course, const char *program, struct workload one,
                             struct workload other) {
  if (!is_installed(program)) {
    bench_note(course->table, "%s is not installed, and is left out.", program);
    return;
  }
  course->workloads[course->count][0] = one;
  course->workloads[course->count++][1] = other;
}

static int run(struct bench *bench, struct error *error) {
  struct course course = {.table = bench_table(bench, "memory", "Slowdown under --mode memory")};
  bench_note(course.table, "The targets are a slowdown under 5%%, and a tenth of heaptrack's. "
                           "sonde's is in CPU time, against a twin on the same CPU.");
  if (!is_installed("heaptrack"))
    bench_note(course.table, "heaptrack is not installed, and is left out.");
  char query[256], requests[32];
  snprintf(query, sizeof query,
           "create table t as select value n, printf('%%x-%%d', value * 7919, value) s from "
           "generate_series(1, %.0f); select count(distinct upper(s) || n) from t",
           bench->seconds * ROWS_PER_SECOND);
  snprintf(requests, sizeof requests, "%.0f", bench->seconds * REQUESTS_PER_SECOND);
  struct bench_path sockets[] = {bench_path(bench, "redis"), bench_path(bench, "twin")};
  struct bench_path unit = bench_path(bench, "has.ii"), compiler = {0};
  int result = is_installed("g++") ? prepare_compile(bench, unit.text, &compiler, error) : 0;
  struct workload sqlite = {"sqlite3", {"sqlite3", ":memory:", query}};
  struct workload compile = {
      "C++ compile",
      {compiler.text, "-quiet", "-fpreprocessed", "-O1", unit.text, "-o", "/dev/null"}};
  add_if_installed(&course, "sqlite3", sqlite, sqlite);
  add_if_installed(&course, "redis-server", redis_on(sockets[0].text, requests),
                   redis_on(sockets[1].text, requests));
  add_if_installed(&course, "g++", compile, compile);
  return result ?: bench_rounds(bench, course.count, run_case, &course, error);
}

const struct bench_suite memory_suite = {
    "memory", "memory mode on sqlite3, redis and a C++ compile, beside heaptrack", run};
