// What tracing costs for each event, beside `trace-cmd record`.
#include "base/file.h"
#include "base/sibling.h"
#include "base/text.h"
#include "bench/stats.h"
#include "bench/suite.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define EVENT "syscalls:sys_enter_lseek"
#define TRACEFS "/sys/kernel/tracing"

enum {
  EVENTS_PER_SECOND = 1000000, // of the time that a case should take
  READY_ATTEMPTS = 2000,
  TRACE_CMD_ATTEMPTS = 4,
};

enum recorder {
  UNTRACED,
  SONDE_DAT,
  SONDE_JSON_LINES,
  TRACE_CMD,
  RECORDER_COUNT,
};

static const char *const rows[] = {"untraced", "sonde, to .dat", "sonde, to .jsonl",
                                   "trace-cmd record"};

static const struct bench_measure total_cpu = {"cpu_ms", "recorder's CPU", BENCH_MILLISECONDS},
                                  idle_cpu = {"empty_cpu_ms", "with no events", BENCH_MILLISECONDS},
                                  event_cpu = {"event_cpu_ns", "for each further event",
                                               BENCH_NANOSECONDS},
                                  call_cpu = {"call_cpu_ns", "target, for each call",
                                              BENCH_NANOSECONDS},
                                  lost_share = {"lost_percent", "lost", BENCH_PERCENT},
                                  cpu_ratio = {"cpu_ratio", "CPU against trace-cmd's", BENCH_RATIO},
                                  event_ratio = {"event_cpu_ratio",
                                                 "the same, for each further event", BENCH_RATIO};

struct cost {
  double cpu_ns, target_cpu_ns, lost;
};

struct suite {
  struct bench_table *table, *targets;
  int tracefs;
  char instance[64]; // trace-cmd's
  uint64_t events;
  size_t count, finished;
  struct cost empty[RECORDER_COUNT], full[RECORDER_COUNT];
};

static int make_calls(void *context) {
  for (uint64_t left = *(const uint64_t *)context; left; left--)
    lseek(-1, 0, SEEK_SET);
  return 0;
}

static int tracefs_mount_detached(void) {
  AUTO_CLOSE int context = fsopen("tracefs", FSOPEN_CLOEXEC);
  return context < 0 || fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0
             ? -1
             : fsmount(context, FSMOUNT_CLOEXEC, 0);
}

static int make_read_only(const char *path) {
  return mount_setattr(AT_FDCWD, path, 0, &(struct mount_attr){.attr_set = MOUNT_ATTR_RDONLY},
                       sizeof(struct mount_attr));
}

// trace-cmd mounts tracefs for good, and writes to sysctls and to files of the top-level buffer.
// In this mount namespace it can change nothing but instances.
static int run_confined(void *arguments) {
  if (unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
      (access(TRACEFS "/instances", F_OK) == 0 ||
       mount("none", TRACEFS, "tracefs", 0, NULL) == 0) &&
      mount(TRACEFS "/instances", TRACEFS "/instances", NULL, MS_BIND, NULL) == 0 &&
      mount("/proc/sys", "/proc/sys", NULL, MS_BIND, NULL) == 0 && make_read_only(TRACEFS) == 0 &&
      make_read_only("/proc/sys") == 0)
    execvp("trace-cmd", arguments);
  perror("cannot run trace-cmd in a mount namespace");
  return EXIT_FAILURE;
}

static int instance_open(const struct suite *suite, const char *file, int flags) {
  char path[128];
  snprintf(path, sizeof path, "%s/%s", suite->instance, file);
  return openat(suite->tracefs, path, flags | O_CLOEXEC);
}

static bool instance_set(const struct suite *suite, const char *file, const char *text) {
  AUTO_CLOSE int fd = instance_open(suite, file, O_WRONLY);
  return fd >= 0 && file_write_all(fd, text, strlen(text)) == 0;
}

static bool instance_says(const struct suite *suite, const char *file, const char *expected) {
  char text[32] = "";
  AUTO_CLOSE int fd = instance_open(suite, file, O_RDONLY);
  return read(fd, text, sizeof text - 1) > 0 && strcmp(text_trim(text), expected) == 0;
}

// The readers of a trace-cmd that was killed take a moment to go.
static void instance_remove(const struct suite *suite) {
  for (int attempt = 0;
       attempt < READY_ATTEMPTS && unlinkat(suite->tracefs, suite->instance, AT_REMOVEDIR) < 0 &&
       errno == EBUSY;
       attempt++)
    usleep(10000);
}

// It turns tracing on before it looks for the process whose exit it is to wait for.
static bool trace_cmd_is_waiting(const struct suite *suite, pid_t pid) {
  char status[KIB];
  return instance_says(suite, "tracing_on", "1") &&
         file_read_text(status, sizeof status, "/proc/%d/status", pid) > 0 &&
         strstr(status, "\nState:\tS");
}

// It gets the same buffers, clock and pid filter as sonde. The instance and its filter are made
// for it: its own filtering also needs the function tracer, and crashes where that is denied.
// -P then only says whose exit to wait for, and -d leaves function tracing off.
static int trace_cmd_start(struct bench *bench, const struct suite *suite,
                           struct bench_process *recorder, const char *pid, const char *output,
                           struct error *error) {
  if (mkdirat(suite->tracefs, suite->instance, 0700) < 0 ||
      !instance_set(suite, "tracing_on", "0") || !instance_set(suite, "set_event_pid", pid))
    return ERROR(error, -errno, "cannot make an instance for trace-cmd: %m");
  const char *const *arguments = BENCH_COMMAND(
      "trace-cmd", "record", "-d", "--no-filter", "--compression", "none", "-o", output, "-B",
      basename(suite->instance), "-b", "4096", "-C", "mono", "-e", EVENT, "-P", pid);
  *recorder = (struct bench_process){
      .may_fail = true, .function = run_confined, .context = (void *)arguments};
  int result = bench_start(bench, recorder, arguments, error);
  for (int attempt = 0; result == 0 && !trace_cmd_is_waiting(suite, recorder->pid); attempt++) {
    if (poll(&(struct pollfd){recorder->pid_fd, POLLIN}, 1, 0) != 1 && attempt < READY_ATTEMPTS)
      result = bench_sleep(bench, 0.01, error);
    else if ((result = bench_stop(bench, recorder, SIGKILL, error)) == 0)
      result = ERROR(error, -ETIMEDOUT, "trace-cmd did not start tracing");
  }
  if (result == 0 && !instance_says(suite, "set_event_pid", pid))
    return ERROR(error, -EPROTO, "trace-cmd changed its instance's pid filter");
  return result;
}

static double sum_after(const char *text, const char *key) {
  double sum = 0;
  for (const char *at = text; (at = strstr(at, key)); at++)
    sum += strtod(at + strlen(key), NULL);
  return sum;
}

static int trace_cmd_count_lost(struct bench *bench, const char *output, uint64_t events,
                                double *lost, struct error *error) {
  struct bench_path report = bench_path(bench, "report.txt");
  AUTO_BENCH_PROCESS struct bench_process process = {.output_path = report.text};
  int result = bench_run(bench, &process,
                         BENCH_COMMAND("trace-cmd", "report", "--stat", "-i", output), error);
  AUTO_CLOSE int fd = open(report.text, O_RDONLY | O_CLOEXEC);
  AUTO_BUFFER struct buffer bytes = {0};
  file_read_all(fd, &bytes, 16 * MIB);
  const char *text = buffer_text(&bytes);
  *lost = sum_after(text, "\noverrun: ");
  if (result == 0 &&
      *lost + sum_after(text, "\nread events: ") + sum_after(text, "\nentries: ") != (double)events)
    return ERROR(error, -EBADMSG, "trace-cmd's file does not account for every call");
  return result;
}

static int sonde_count_lost(const char *path, uint64_t events, double *lost, struct error *error) {
  AUTO_BENCH_STATS json_object *stats = NULL;
  int result = bench_stats_read(path, &stats, error);
  if (result < 0)
    return result;
  if (bench_stats_number(stats, "seen") != events)
    return ERROR(error, -EPROTO, "the trace does not account for every call");
  *lost = (double)bench_stats_number(stats, "lost");
  return 0;
}

static int measure_once(struct bench *bench, const struct suite *suite, enum recorder kind,
                        uint64_t events, struct cost *cost, struct error *error) {
  AUTO_BENCH_PROCESS struct bench_process target = {
      .is_held = true, .function = make_calls, .context = &events};
  AUTO_BENCH_PROCESS struct bench_process recorder = {0};
  const char *name = kind == SONDE_JSON_LINES ? "trace.jsonl" : "trace.dat";
  struct bench_path output = bench_path(bench, "%s", name), stats = bench_path(bench, "stats.json");
  int result = bench_start(bench, &target, BENCH_COMMAND("target"), error);
  char pid[16];
  snprintf(pid, sizeof pid, "%d", target.pid);
  if (result == 0 && kind == TRACE_CMD)
    result = trace_cmd_start(bench, suite, &recorder, pid, output.text, error);
  else if (result == 0 && kind != UNTRACED &&
           (result = bench_start(bench, &recorder,
                                 BENCH_COMMAND(bench->sonde, "trace", "-e", EVENT, "-o",
                                               output.text, "--stats", stats.text, "-p", pid),
                                 error)) == 0)
    result = bench_wait_for_log(bench, &recorder, "tracing ", error);
  if (result < 0)
    return result;
  bench_release(&target);
  // The target is reaped last, as trace-cmd may not have found it yet.
  if (kind == UNTRACED || (result = bench_wait(bench, &recorder, error)) == 0)
    result = bench_wait(bench, &target, error);
  *cost = (struct cost){(double)recorder.cpu_ns, (double)target.cpu_ns};
  if (result == 0 && kind != UNTRACED)
    result = kind == TRACE_CMD
                 ? trace_cmd_count_lost(bench, output.text, events, &cost->lost, error)
                 : sonde_count_lost(stats.text, events, &cost->lost, error);
  if (result == 0 && kind == TRACE_CMD && recorder.exit_status)
    bench_note(suite->table, "trace-cmd wrote its file and then failed, as it does where the "
                             "function tracer is denied.");
  bench_remove(bench, name);
  if (result == 0)
    instance_remove(suite);
  return result;
}

// Now and then, trace-cmd's own counts do not add up. Such a run is no comparison.
static int measure(struct bench *bench, const struct suite *suite, enum recorder kind,
                   uint64_t events, struct cost *cost, struct error *error) {
  for (int attempt = 1;; attempt++) {
    int result = measure_once(bench, suite, kind, events, cost, error);
    if (kind != TRACE_CMD || result != -EBADMSG || attempt == TRACE_CMD_ATTEMPTS)
      return result;
    instance_remove(suite);
  }
}

// Only delivered events count, so that losing them cannot look cheap.
static double cpu_for_each_event(const struct suite *suite, enum recorder kind) {
  return (suite->full[kind].cpu_ns - suite->empty[kind].cpu_ns) /
         ((double)suite->events - suite->full[kind].lost);
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct suite *suite = context;
  enum recorder kind = (enum recorder)index;
  struct cost *empty = &suite->empty[kind], *full = &suite->full[kind];
  int result = measure(bench, suite, kind, 0, empty, error);
  if (result < 0 || (result = measure(bench, suite, kind, suite->events, full, error)) < 0)
    return result;
  bench_record(suite->table, rows[kind], &call_cpu, full->target_cpu_ns / (double)suite->events);
  if (kind != UNTRACED) {
    bench_record(suite->table, rows[kind], &total_cpu, full->cpu_ns / 1e6);
    bench_record(suite->table, rows[kind], &idle_cpu, empty->cpu_ns / 1e6);
    bench_record(suite->table, rows[kind], &event_cpu, cpu_for_each_event(suite, kind));
    bench_record(suite->table, rows[kind], &lost_share, 100 * full->lost / (double)suite->events);
  }
  if (!suite->targets || ++suite->finished % suite->count)
    return 0;
  bench_record_at_most(suite->targets, rows[SONDE_DAT], &cpu_ratio,
                       suite->full[SONDE_DAT].cpu_ns / suite->full[TRACE_CMD].cpu_ns, 1);
  bench_record_at_most(suite->targets, rows[SONDE_DAT], &event_ratio,
                       cpu_for_each_event(suite, SONDE_DAT) / cpu_for_each_event(suite, TRACE_CMD),
                       1);
  return 0;
}

static int run(struct bench *bench, struct error *error) {
  AUTO_CLOSE int tracefs = tracefs_mount_detached();
  struct suite suite = {.tracefs = tracefs,
                        .events = (uint64_t)MAX(bench->seconds * EVENTS_PER_SECOND, 1),
                        .count = RECORDER_COUNT};
  suite.table = bench_table(bench, "trace", "Tracing %.0f system calls", (double)suite.events);
  AUTO_BENCH_PROCESS struct bench_process trial = {.may_fail = true};
  int result = bench_run(
      bench, &trial,
      BENCH_COMMAND(bench->sonde, "trace", "-e", EVENT, "--", bench->sonde, "--version"), error);
  if (result < 0 || trial.exit_status) {
    bench_note(suite.table, "Not measured: %s cannot be traced here; see `sonde doctor`.", EVENT);
    return result;
  }
  bench_note(suite.table,
             "A recorder's CPU is that of all its processes, writing the file included.");
  if (tracefs < 0 || !program_is_installed("trace-cmd")) {
    bench_note(suite.table, "For a comparison, install trace-cmd and run as root.");
    suite.count = TRACE_CMD;
  } else {
    bench_note(suite.table, "trace-cmd is not charged for making and removing its instance.");
    suite.targets = bench_table(bench, "trace_targets", "Tracing, against its target");
  }
  snprintf(suite.instance, sizeof suite.instance, "instances/sonde-bench-%d", getpid());
  result = bench_rounds(bench, suite.count, run_case, &suite, error);
  instance_remove(&suite);
  return result;
}

const struct bench_suite trace_suite = {"trace",
                                        "CPU for each traced event, beside trace-cmd record", run};
