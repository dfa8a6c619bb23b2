// What it costs to see a program's own functions, beside each runtime's usual profiler.
#include "base/clock.h"
#include "base/file.h"
#include "bench/sonde_run.h"
#include "bench/trial.h"
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>

enum {
  HZ = 999,
  COST_SECONDS = 10,
  SLOWDOWN_SECONDS = 3,
};

// Each serves requests as servers.h describes, 30 frames deep.
static const struct script {
  const char *name, *program, *file, *text;
  double warm_seconds;
} scripts[] = {
    {"Python", "python3", "work.py",
     "import sys\n"
     "def dive(depth, n):\n"
     "  if depth: return dive(depth - 1, n) + 1\n"
     "  while n: n -= 1\n"
     "  return n\n"
     "print(flush=True)\n"
     "for line in sys.stdin: print(dive(29, 100 * int(line)), flush=True)\n"},
    {"Java", "java", "Work.java",
     "class Work {\n"
     "  static long dive(int depth, long n) {\n"
     "    if (depth > 0) return dive(depth - 1, n) + 1;\n"
     "    long x = n;\n"
     "    while (n-- > 0) x = x * 31 + (x >>> 7);\n"
     "    return x;\n"
     "  }\n"
     "  public static void main(String[] arguments) {\n"
     "    System.out.println();\n"
     "    for (java.util.Scanner in = new java.util.Scanner(System.in); in.hasNextLong();)\n"
     "      System.out.println(dive(29, 1000 * in.nextLong()));\n"
     "  }\n"
     "}\n",
     1},
    {"Node", "node", "work.js",
     "const fs = require('fs'), line = Buffer.alloc(32);\n"
     "function dive(depth, n) {\n"
     "  if (depth) return dive(depth - 1, n) + 1;\n"
     "  let x = 1;\n"
     "  while (n--) x = (x * 31 + 7) | 0;\n"
     "  return x;\n"
     "}\n"
     "for (let x = 0, size; fs.writeSync(1, x + '\\n'), size = fs.readSync(0, line);)\n"
     "  x = dive(29, 1000 * parseInt(line.toString('utf8', 0, size)));\n",
     0.3},
    {"Ruby", "ruby", "work.rb",
     "def dive(depth, n)\n"
     "  return dive(depth - 1, n) + 1 if depth > 0\n"
     "  n -= 1 while n > 0\n"
     "  n\n"
     "end\n"
     "$stdout.sync = true\n"
     "puts\n"
     "$stdin.each_line { |line| puts dive(29, 100 * line.to_i) }\n"},
    {"PHP", "php", "work.php",
     "<?php\n"
     "function dive($depth, $n) {\n"
     "  if ($depth) return dive($depth - 1, $n) + 1;\n"
     "  while ($n) $n--;\n"
     "  return $n;\n"
     "}\n"
     "for (print \"\\n\"; $line = fgets(STDIN);) echo dive(29, 100 * (int)$line), \"\\n\";\n"},
};

// With neither a command nor an option, it is sonde.
static const struct profiler {
  const char *script, *name;
  const char *command[8]; // the pid, the rate, the duration and the output follow it
  const char *output_option;
  const char *options[2]; // of the target, for one that runs inside it
} profilers[] = {
    {"Python", "sonde"},
    {"Python",
     "py-spy --nonblocking",
     {"py-spy", "record", "--format=raw", "--nonblocking"},
     "--output"},
    {"Python", "py-spy", {"py-spy", "record", "--format=raw"}, "--output"},
    {"Java", "sonde"},
    {"Java", "JFR",
     .options = {"-XX:StartFlightRecording=settings=none,+jdk.ExecutionSample#enabled=true,"
                 "+jdk.ExecutionSample#period=1ms,disk=false",
                 "-Xlog:jfr+startup=off"}},
    {"Node", "sonde"},
    {"Node", "node --cpu-prof", .options = {"--cpu-prof", "--cpu-prof-name=/dev/null"}},
    {"Ruby", "sonde"},
    {"Ruby",
     "rbspy",
     {"rbspy", "record", "--silent", "--format=collapsed", "--raw-file=/dev/null"},
     "--file"},
    {"PHP", "sonde"},
};

static const struct bench_measure cpu = {"profiler_us", "profiler's CPU", BENCH_MICROSECONDS},
                                  running = {"running_percent", "target running", BENCH_PERCENT},
                                  whole = {"whole_percent", "whole stacks", BENCH_PERCENT},
                                  memory = {"agent_peak_mib", "agent's peak memory", BENCH_MIB};

static bool is_installed(const char *program) {
  return bench_server_is_installed(&(struct bench_server){.arguments = {program}});
}

static const struct script *script_of(const struct profiler *profiler) {
  const struct script *script = scripts;
  while (strcmp(script->name, profiler->script) != 0)
    script++;
  return script;
}

// The CPU time of the thread that has had the most.
static uint64_t busiest_ns(pid_t pid) {
  char pattern[64], text[64];
  snprintf(pattern, sizeof pattern, "/proc/%d/task/*/schedstat", pid);
  glob_t found = {0};
  glob(pattern, 0, NULL, &found);
  uint64_t most_ns = 0;
  for (size_t i = 0; i < found.gl_pathc; i++)
    if (file_read_text(text, sizeof text, "%s", found.gl_pathv[i]) > 0)
      most_ns = MAX(most_ns, (uint64_t)strtoull(text, NULL, 10));
  globfree(&found);
  return most_ns;
}

static int start_target(struct bench *bench, const struct profiler *profiler,
                        struct bench_process *target, struct error *error) {
  static const char endless[] = "1000000000\n";
  const struct script *script = script_of(profiler);
  struct bench_path path = bench_path(bench, "%s", script->file);
  const char *const *options = profiler->options;
  int result =
      bench_start(bench, target,
                  options[0] ? BENCH_COMMAND(script->program, options[0], options[1], path.text)
                             : BENCH_COMMAND(script->program, path.text),
                  error);
  if (result < 0 || (result = bench_wait_for_channel(bench, target, error)) < 0)
    return result;
  if (file_write_all(target->channel_fd, endless, strlen(endless)) < 0)
    return ERROR(error, -ECHILD, "%s would not run", script->program);
  return bench_sleep(bench, script->warm_seconds + 0.1, error);
}

// Sets the CPU time that it took outside the target.
static int run_profiler(struct bench *bench, const struct profiler *profiler, pid_t pid,
                        unsigned seconds, struct cost *cost, struct error *error) {
  if (profiler->options[0])
    return bench_sleep(bench, seconds, error);
  if (!profiler->command[0]) {
    AUTO_SONDE_RUN struct sonde_run run = {.hz = HZ, .seconds = seconds};
    int result = sonde_attach(bench, &run, pid, error);
    return result < 0 ? result : sonde_finish(bench, &run, cost, error);
  }
  char numbers[3][32];
  snprintf(numbers[0], sizeof numbers[0], "--pid=%d", pid);
  snprintf(numbers[1], sizeof numbers[1], "--rate=%d", HZ);
  snprintf(numbers[2], sizeof numbers[2], "--duration=%u", seconds);
  struct bench_path output = bench_path(bench, "peer.out");
  const char *rest[] = {numbers[0],  numbers[1], numbers[2], profiler->output_option,
                        output.text, NULL};
  const char *arguments[ARRAY_SIZE(profiler->command) + ARRAY_SIZE(rest)];
  size_t count = 0;
  for (; profiler->command[count]; count++)
    arguments[count] = profiler->command[count];
  memcpy(arguments + count, rest, sizeof rest);
  AUTO_BENCH_PROCESS struct bench_process peer = {0};
  int result = bench_run(bench, &peer, arguments, error);
  cost->client_cpu_ns = peer.cpu_ns;
  return result;
}

static int run_cost(struct bench *bench, size_t index, void *table, struct error *error) {
  const struct profiler *profiler = &profilers[index];
  const char *needed[] = {script_of(profiler)->program, profiler->command[0]};
  for (size_t i = 0; i < ARRAY_SIZE(needed); i++) {
    if (needed[i] && !is_installed(needed[i])) {
      bench_note(table, "%s is not installed, and is left out.", needed[i]);
      return 0;
    }
  }
  char row[64];
  snprintf(row, sizeof row, "%s, %s", profiler->script, profiler->name);
  AUTO_BENCH_PROCESS struct bench_process target = {.has_channel = true};
  struct cost cost = {0};
  int result = start_target(bench, profiler, &target, error);
  uint64_t start_ns = clock_now_ns(), all_ns = bench_cpu_ns(target.pid),
           work_ns = busiest_ns(target.pid);
  unsigned seconds = (unsigned)MAX(COST_SECONDS * bench->seconds, 1);
  if (result == 0)
    result = run_profiler(bench, profiler, target.pid, seconds, &cost, error);
  if (result == -ECHILD)
    bench_note(table, "Left out: %s, as %s", row, error->message);
  if (result < 0)
    return result == -ECHILD ? 0 : result;
  all_ns = bench_cpu_ns(target.pid) - all_ns;
  work_ns = busiest_ns(target.pid) - work_ns;
  uint64_t inside_ns = profiler->options[0] ? all_ns - MIN(work_ns, all_ns) : 0;
  bench_record(table, row, &cpu,
               (double)(cost.recorder_cpu_ns + cost.client_cpu_ns + inside_ns) / 1e3 / HZ /
                   seconds);
  bench_record(table, row, &running, 100 * (double)work_ns / (double)(clock_now_ns() - start_ns));
  if (cost.samples) {
    bench_record(table, row, &whole, cost_whole_percent(&cost));
    bench_record(table, row, &memory, (double)cost.recorder_peak_bytes / MIB);
  }
  return 0;
}

static int run_slowdown(struct bench *bench, size_t index, void *table, struct error *error) {
  const struct script *script = &scripts[index];
  if (!is_installed(script->program))
    return 0;
  struct bench_path path = bench_path(bench, "%s", script->file);
  struct bench_server server = {script->name, {script->program, path.text}};
  AUTO_TRIAL struct trial trial = {0};
  int result = trial_run(
      bench, &(struct trial_settings){&server, TRIAL_SONDE, HZ, SLOWDOWN_SECONDS * bench->seconds},
      &trial, error);
  if (result == 0)
    bench_record_differences(table, script->name, &bench_slowdown, trial.differences, trial.count);
  if (result == -ECHILD)
    bench_note(table, "Left out: %s, as %s", script->name, error->message);
  return result == -ECHILD ? 0 : result;
}

static int run(struct bench *bench, struct error *error) {
  for (size_t i = 0; i < ARRAY_SIZE(scripts); i++) {
    struct bench_path path = bench_path(bench, "%s", scripts[i].file);
    AUTO_CLOSE int fd = open(path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    int result = fd < 0 ? -errno : file_write_all(fd, scripts[i].text, strlen(scripts[i].text));
    if (result < 0)
      return ERROR(error, result, "cannot write %s: %s", path.text, strerror(-result));
  }
  struct bench_table *table = bench_table(
      bench, "runtime_cost", "A program 30 frames deep, at 999 Hz: for each sample asked for");
  bench_note(table,
             "The CPU time is from attach to output. Of a profiler inside the target, it is that "
             "of the other threads, which leaves out its signal handler.");
  int result = sonde_warm_cache(bench, error);
  if (result < 0 ||
      (result = bench_rounds(bench, ARRAY_SIZE(profilers), run_cost, table, error)) < 0)
    return result;
  bench_show(bench);
  table = bench_table(bench, "runtime_slowdown", "Slowdown under sonde at 999 Hz");
  return bench_rounds(bench, ARRAY_SIZE(scripts), run_slowdown, table, error);
}

const struct bench_suite runtimes_suite = {
    "runtimes", "Python, Java, Node, Ruby and PHP, beside py-spy, JFR, node --cpu-prof and rbspy",
    run};
