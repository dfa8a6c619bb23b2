// What timing a function's calls costs, beside bpftrace making the same histogram.
#include "base/clock.h"
#include "base/file.h"
#include "base/sibling.h"
#include "bench/programs.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

enum {
  BATCH_CALLS = 1000,
  MOST_BATCHES = 1000,
  CODE_BYTES = 64,
  SETTLE_MS = 300,
};

long bench_timed_call(long value);

__attribute__((noinline)) static void consume(long value) {
  __asm__ volatile("" : : "r"(value) : "memory");
}

// As most functions do, it saves a register and makes a call. It is weak so that it is not inlined.
__attribute__((weak, visibility("default"))) long bench_timed_call(long value) {
  consume(value);
  __asm__ volatile("" : "+r"(value));
  return value + 1;
}

static const struct subject {
  const char *row, *function;
} subjects[] = {{"own function", "bench_timed_call"}, {"library function", "adler32_z"}};

struct figures {
  double call_ns, first_probe_ms, memory_mib, host_mib;
};

static const struct bench_measure call = {"call_ns", "a timed call", BENCH_NANOSECONDS},
                                  first = {"first_probe_ms", "first probe", BENCH_MILLISECONDS},
                                  memory = {"peak_memory_mib", "peak memory", BENCH_MIB},
                                  host = {"host_memory_mib", "memory on the host", BENCH_MIB},
                                  ratio = {"ratio", "over bpftrace's", BENCH_RATIO};

struct work {
  const struct subject *subject;
  double seconds;
  __typeof__(adler32_z) *checksum;
};

// Waits for a byte, and answers with a call's CPU time in the median batch.
static int target_main(void *context) {
  const struct work *work = context;
  static double batches_ns[MOST_BATCHES];
  size_t count = 0;
  char byte;
  if (read(STDIN_FILENO, &byte, 1) != 1)
    return EXIT_FAILURE;
  uint64_t end_ns = clock_cpu_ns() + (uint64_t)(work->seconds * 1e9);
  do {
    uint64_t start_ns = clock_cpu_ns();
    for (long i = 0; i < BATCH_CALLS; i++)
      consume(work->subject == subjects ? bench_timed_call(i)
                                        : (long)work->checksum(1, (const Bytef *)"x", 1));
    batches_ns[count++] = (double)(clock_cpu_ns() - start_ns) / BATCH_CALLS;
  } while (count < MOST_BATCHES && clock_cpu_ns() < end_ns);
  double median_ns = bench_summarize(batches_ns, count).median;
  return file_write_all(STDOUT_FILENO, &median_ns, sizeof median_ns) < 0 ||
         read(STDIN_FILENO, &byte, 1) < 0;
}

static uint64_t tree_peak_kib(pid_t pid) {
  char children[1024], *end;
  uint64_t kib = bench_status_number(pid, "VmHWM");
  if (file_read_text(children, sizeof children, "/proc/%d/task/%d/children", pid, pid) > 0)
    for (char *at = children; (pid = (pid_t)strtol(at, &end, 10)) > 0; at = end)
      kib += tree_peak_kib(pid);
  return kib;
}

static void library_close(void **library) {
  if (*library)
    dlclose(*library);
}

// The target is a fork of this process, so it has the code at the same address.
static int wait_for_probe(struct bench *bench, pid_t pid, const void *code, const char *before,
                          struct error *error) {
  char path[32], seen[CODE_BYTES];
  snprintf(path, sizeof path, "/proc/%d/mem", pid);
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
  uint64_t end_ns = clock_now_ns() + LIMIT_BENCH_PATIENCE_MS / 4 * NS_PER_MS;
  int result;
  while ((result = file_read_at(fd, seen, sizeof seen, (uintptr_t)code)) == 0 &&
         memcmp(seen, before, sizeof seen) == 0) {
    if (clock_now_ns() > end_ns)
      return ERROR(error, -ETIMEDOUT, "no probe came");
    if ((result = bench_sleep(bench, 0.001, error)) < 0)
      return result;
  }
  return result < 0 ? ERROR(error, result, "cannot read %s: %s", path, strerror(-result)) : 0;
}

static int measure(struct bench *bench, const struct subject *subject, bool is_peer,
                   struct figures *figures, struct error *error) {
  struct bench_path copy = bench_path(bench, "module-0.so");
  CLEANUP(library_close)
  void *library = subject == subjects ? dlopen(NULL, RTLD_NOW) : dlopen(copy.text, RTLD_NOW);
  void *code = library ? dlsym(library, subject->function) : NULL;
  if (!code)
    return ERROR(error, -ENOENT, "cannot load %s", subject->function);
  char before[CODE_BYTES];
  memcpy(before, code, sizeof before);
  struct work work = {subject, bench->seconds / 2, code};
  AUTO_BENCH_PROCESS struct bench_process target = {
      .has_channel = true, .function = target_main, .context = &work};
  AUTO_BENCH_PROCESS struct bench_process tool = {0};
  int result = bench_start(bench, &target, BENCH_COMMAND("the target"), error);
  char pid[16], script[2 * PATH_MAX + 256], log[256];
  const char *path = subject == subjects ? bench->sonde : copy.text;
  snprintf(pid, sizeof pid, "%d", target.pid);
  snprintf(script, sizeof script,
           "uprobe:%s:%s { @start[tid] = nsecs } uretprobe:%s:%s /@start[tid]/ "
           "{ @ns = hist(nsecs - @start[tid]); delete(@start[tid]) }",
           path, subject->function, path, subject->function);
  uint64_t start_ns = clock_now_ns();
  if (result == 0)
    result = bench_start(bench, &tool,
                         is_peer ? BENCH_COMMAND("bpftrace", "-p", pid, "-e", script)
                                 : BENCH_COMMAND(bench->sonde, "latency", "--max-slowdown", "100%",
                                                 subject->function, "-p", pid),
                         error);
  if (result < 0)
    return result;
  if ((result = wait_for_probe(bench, target.pid, code, before, error)) < 0)
    return ERROR(error, result, "%s: %s", error->message, bench_log_tail(&tool, log, sizeof log));
  figures->first_probe_ms = (double)(clock_now_ns() - start_ns) / 1e6;
  if ((result = bench_sleep(bench, SETTLE_MS / 1e3, error)) < 0)
    return result;
  if (file_write_all(target.channel_fd, "", 1) < 0 ||
      (result = bench_wait_for_channel(bench, &target, error)) < 0 ||
      read(target.channel_fd, &figures->call_ns, sizeof figures->call_ns) !=
          sizeof figures->call_ns)
    return result < 0 ? result : ERROR(error, -EPIPE, "the target ended early");
  figures->memory_mib = (double)tree_peak_kib(tool.pid) / KIB;
  figures->host_mib =
      figures->memory_mib - (is_peer ? 0 : (double)bench_status_number(tool.pid, "VmHWM") / KIB);
  // bpftrace's output is not needed, so nothing depends on its noticing a SIGINT.
  return bench_stop(bench, &tool, is_peer ? SIGKILL : SIGINT, error);
}

static void record_ratio(struct bench_table *table, const struct subject *subject, const char *what,
                         double value, double target) {
  char row[128];
  snprintf(row, sizeof row, "%s, %s", what, subject->row);
  bench_record_at_most(table, row, &ratio, value, target);
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct bench_table **tables = context;
  const struct subject *subject = &subjects[index];
  struct figures figures[2];
  for (size_t is_peer = 0; is_peer < (tables[1] ? 2U : 1U); is_peer++) {
    int result = measure(bench, subject, is_peer, &figures[is_peer], error);
    if (result < 0)
      return result;
    char row[128];
    snprintf(row, sizeof row, "%s, %s", is_peer ? "bpftrace" : "sonde", subject->row);
    bench_record(tables[0], row, &call, figures[is_peer].call_ns);
    bench_record(tables[0], row, &first, figures[is_peer].first_probe_ms);
    bench_record(tables[0], row, &memory, figures[is_peer].memory_mib);
    bench_record(tables[0], row, &host, figures[is_peer].host_mib);
  }
  if (!tables[1])
    return 0;
  record_ratio(tables[1], subject, call.label, figures[0].call_ns / figures[1].call_ns, 1);
  record_ratio(tables[1], subject, first.label,
               figures[0].first_probe_ms / figures[1].first_probe_ms, 0.1);
  record_ratio(tables[1], subject, host.label, figures[0].host_mib / figures[1].host_mib, 0.1);
  return 0;
}

static int run(struct bench *bench, struct error *error) {
  struct bench_table *tables[2] = {
      bench_table(bench, "latency", "Timing every call of a function")};
  AUTO_BENCH_PROCESS struct bench_process trial = {.may_fail = true};
  char log[256];
  int result =
      bench_run(bench, &trial, BENCH_COMMAND(bench->sonde, "latency", "exit", "--", "true"), error);
  if (result < 0 || trial.exit_status) {
    bench_note(tables[0], "Not measured: %s", bench_log_tail(&trial, log, sizeof log));
    return result;
  }
  bench_note(tables[0],
             "Memory is the resident size of all of a tool's processes, without its BPF maps. "
             "The host needs all but sonde's client.");
  if (program_is_installed("bpftrace"))
    tables[1] = bench_table(bench, "latency_targets", "Beside bpftrace");
  else
    bench_note(tables[0], "bpftrace is not installed.");
  // bpftrace probes every user of a file, so the library is a copy of zlib.
  if ((result = many_modules_prepare(bench, 1, error)) < 0)
    return result;
  return bench_rounds(bench, ARRAY_SIZE(subjects), run_case, tables, error);
}

const struct bench_suite latency_suite = {"latency", "timing a function's calls, beside bpftrace",
                                          run};
