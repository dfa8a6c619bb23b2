// How much memory mode slows three programs that allocate all the time, beside heaptrack.
#include "base/file.h"
#include "bench/servers.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

enum {
  ROWS_PER_SECOND = 1500000,
  REQUESTS_PER_SECOND = 1000000,
  MOST_ARGUMENTS = 16,
  SOCKET_TRIES = 2000,
};

enum profiler {
  PROFILER_NONE,
  PROFILER_SONDE,
  PROFILER_HEAPTRACK,
  PROFILERS,
};

struct workload {
  const char *name;
  const char *target[MOST_ARGUMENTS - 3];
  // For a server, which is timed while this runs, and then told to exit.
  const char *client[MOST_ARGUMENTS], *socket;
};

struct course {
  struct workload workloads[3];
  size_t count;
  struct bench_table *table;
  unsigned turn;
};

struct timing {
  double wall_ns, cpu_ns;
};

static const struct bench_measure plain = {"plain_s", "alone", BENCH_SECONDS},
                                  slowdown = {"slowdown_percent", "slowdown", BENCH_PERCENT},
                                  cpu_slowdown = {"cpu_slowdown_percent", "in CPU time",
                                                  BENCH_PERCENT},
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

static int serve(struct bench *bench, const struct workload *workload, struct bench_process *target,
                 struct timing *timing, struct error *error) {
  int result = 0;
  for (int i = 0; result == 0 && i < SOCKET_TRIES && access(workload->socket, F_OK) < 0; i++)
    result = bench_sleep(bench, 0.01, error);
  AUTO_BENCH_PROCESS struct bench_process client = {0}, ender = {0};
  result = result
               ?: bench_run(bench, &client, workload->client, error)
               ?: bench_run(bench, &ender,
                            BENCH_COMMAND("redis-cli", "-s", workload->socket, "shutdown", "nosave"),
                            error)
               ?: bench_wait(bench, target, error);
  timing->wall_ns = (double)client.wall_ns;
  return result;
}

static int time_once(struct bench *bench, const struct workload *workload, enum profiler profiler,
                     struct timing *timing, struct error *error) {
  struct bench_path output = bench_path(bench, "heaptrack");
  const char *arguments[MOST_ARGUMENTS] = {"heaptrack", "-o", output.text};
  memcpy(arguments + 3, workload->target, sizeof workload->target);
  AUTO_BENCH_PROCESS struct bench_process target = {.is_held = true}, sonde = {0};
  int result = bench_start_loaded(bench, &target,
                                  arguments + (profiler == PROFILER_HEAPTRACK ? 0 : 3), error);
  if (result == 0 && profiler == PROFILER_SONDE)
    result = attach(bench, &sonde, target.pid, error);
  if (result < 0)
    return result;
  bench_release(&target);
  result = workload->socket ? serve(bench, workload, &target, timing, error)
                            : bench_wait(bench, &target, error);
  timing->wall_ns = workload->socket ? timing->wall_ns : (double)target.wall_ns;
  timing->cpu_ns = (double)target.cpu_ns;
  return result == 0 && profiler == PROFILER_SONDE ? bench_wait(bench, &sonde, error) : result;
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct course *course = context;
  const struct workload *workload = &course->workloads[index];
  struct timing timings[PROFILERS] = {0};
  // The two that differ least run next to each other, in either order.
  enum profiler first = course->turn++ / course->count % 2 ? PROFILER_SONDE : PROFILER_NONE;
  enum profiler order[] = {first, first == PROFILER_NONE ? PROFILER_SONDE : PROFILER_NONE,
                           PROFILER_HEAPTRACK};
  for (size_t i = 0; i < ARRAY_SIZE(order) - !is_installed("heaptrack"); i++) {
    int result = time_once(bench, workload, order[i], &timings[order[i]], error);
    if (result == -ECHILD)
      bench_note(course->table, "Left out: %s, as %s", workload->name, error->message);
    if (result < 0)
      return result == -ECHILD ? 0 : result;
  }
  double ours = timings[PROFILER_SONDE].wall_ns / timings[PROFILER_NONE].wall_ns - 1;
  double theirs = timings[PROFILER_HEAPTRACK].wall_ns / timings[PROFILER_NONE].wall_ns - 1;
  bench_record(course->table, workload->name, &plain, timings[PROFILER_NONE].wall_ns / 1e9);
  bench_record(course->table, workload->name, &slowdown, 100 * ours);
  bench_record(course->table, workload->name, &cpu_slowdown,
               100 * (timings[PROFILER_SONDE].cpu_ns / timings[PROFILER_NONE].cpu_ns - 1));
  if (timings[PROFILER_HEAPTRACK].wall_ns > 0) {
    bench_record(course->table, workload->name, &peer, 100 * theirs);
    bench_record(course->table, workload->name, &ratio, ours / theirs);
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

static void add_if_installed(struct course *course, const char *program, struct workload workload) {
  if (is_installed(program))
    course->workloads[course->count++] = workload;
  else
    bench_note(course->table, "%s is not installed, and is left out.", program);
}

static int run(struct bench *bench, struct error *error) {
  struct course course = {.table = bench_table(bench, "memory", "Slowdown under --mode memory")};
  bench_note(course.table, "The targets are a slowdown under 5%%, and a tenth of heaptrack's.");
  if (!is_installed("heaptrack"))
    bench_note(course.table, "heaptrack is not installed, and is left out.");
  char query[256], requests[32];
  snprintf(query, sizeof query,
           "create table t as select value n, printf('%%x-%%d', value * 7919, value) s from "
           "generate_series(1, %.0f); select count(distinct upper(s) || n) from t",
           bench->seconds * ROWS_PER_SECOND);
  snprintf(requests, sizeof requests, "%.0f", bench->seconds * REQUESTS_PER_SECOND);
  struct bench_path socket = bench_path(bench, "redis"), unit = bench_path(bench, "has.ii");
  struct bench_path compiler = {0};
  int result = is_installed("g++") ? prepare_compile(bench, unit.text, &compiler, error) : 0;
  add_if_installed(&course, "sqlite3",
                   (struct workload){"sqlite3", {"sqlite3", ":memory:", query}});
  add_if_installed(
      &course, "redis-server",
      (struct workload){"redis",
                        {"redis-server", "--port", "0", "--save", "", "--unixsocket", socket.text},
                        {"redis-benchmark", "-s", socket.text, "-q", "-t", "set", "-P", "32", "-r",
                         "1000000", "-n", requests},
                        socket.text});
  add_if_installed(&course, "g++",
                   (struct workload){"C++ compile",
                                     {compiler.text, "-quiet", "-fpreprocessed", "-O1", unit.text,
                                      "-o", "/dev/null"}});
  return result ?: bench_rounds(bench, course.count, run_case, &course, error);
}

const struct bench_suite memory_suite = {
    "memory", "memory mode on sqlite3, redis and a C++ compile, beside heaptrack", run};
