#include "bench/perf_run.h"

#include "base/file.h"
#include "base/sibling.h"
#include "bench/bare_sample.h"
#include "bench/perf_output.h"
#include "proto/request_limits.h"
#include <errno.h>
#include <signal.h>
#include <sys/resource.h>

enum {
  DEFAULT_RING_BYTES = 512 * KIB,
  WANTED_RING_MS = 32,
};

// As far as the locked-memory limit and the cap that sonde keeps to allow.
static uint64_t tuned_ring_bytes(const struct perf_run *run) {
  struct rlimit limit = {0};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  uint64_t allowed =
      geteuid() == 0 ? LIMIT_CAPTURE_RING_BYTES : MIN(limit.rlim_cur, LIMIT_CAPTURE_RING_BYTES);
  uint64_t wanted = (uint64_t)run->hz * run->copy_bytes * WANTED_RING_MS / 1000;
  uint64_t size = DEFAULT_RING_BYTES;
  while (size < wanted && 2 * size * (uint64_t)sysconf(_SC_NPROCESSORS_ONLN) <= allowed)
    size *= 2;
  return size;
}

int perf_attach(struct bench *bench, struct perf_run *run, pid_t pid, struct error *error) {
  char hz[16], target[16], call_graph[40], ring[40];
  snprintf(hz, sizeof hz, "%u", run->hz);
  snprintf(target, sizeof target, "%d", pid);
  snprintf(call_graph, sizeof call_graph, "--call-graph=dwarf,%u", run->copy_bytes);
  snprintf(ring, sizeof ring, "--mmap-pages=%uK", (unsigned)(tuned_ring_bytes(run) / KIB));
  struct bench_path build_ids = bench_path(bench, "%s", run->build_id_folder);
  struct bench_path data = bench_path(bench, "perf.data");
  const char *arguments[20] = {"perf",
                               "--buildid-dir",
                               build_ids.text,
                               "record",
                               "--event=cpu-clock",
                               "-F",
                               hz,
                               "-p",
                               target,
                               "-o",
                               data.text,
                               "--control=fd:0,1",
                               run->copy_bytes ? call_graph : "-g"};
  size_t count = 13;
  // perf asks for kernel frames even when it leaves the kernel out, which recent kernels refuse.
  if (!bare_may_sample_kernel())
    arguments[count++] = "--user-callchains";
  if (run->compresses)
    arguments[count++] = "-z";
  if (run->is_tuned) {
    arguments[count++] = "--no-buildid";
    arguments[count++] = "--no-bpf-event";
  }
  if (run->is_tuned && tuned_ring_bytes(run) > DEFAULT_RING_BYTES)
    arguments[count] = ring;
  bench_remove(bench, "perf.data");
  run->process.has_channel = true;
  int result = bench_start(bench, &run->process, arguments, error);
  if (result < 0)
    return result;
  // perf answers from its main loop, by when the events are enabled.
  file_write_all(run->process.channel_fd, "ping\n", 5);
  result = bench_wait_for_channel(bench, &run->process, error);
  run->ring_bytes = bench_ring_bytes(run->process.pid);
  run->start_cpu_ns = bench_cpu_ns(run->process.pid);
  return result;
}

static int count_file(const char *path, void (*count)(FILE *file, struct cost *cost),
                      struct cost *cost, struct error *error) {
  FILE *file = fopen(path, "re");
  if (!file)
    return ERROR(error, -errno, "cannot read %s: %m", path);
  count(file, cost);
  fclose(file);
  // Left there, it would be written to the disk during some later run.
  unlink(path);
  return 0;
}

int perf_finish(struct bench *bench, struct perf_run *run, struct cost *cost, struct error *error) {
  struct bench_path build_ids = bench_path(bench, "%s", run->build_id_folder);
  struct bench_path data = bench_path(bench, "perf.data"), text = bench_path(bench, "perf.txt");
  AUTO_BENCH_PROCESS struct bench_process script = {.output_path = text.text};
  int result = bench_stop(bench, &run->process, SIGINT, error);
  if (result == 0)
    result = bench_run(bench, &script,
                       BENCH_COMMAND("perf", "--buildid-dir", build_ids.text, "script", "-i",
                                     data.text, "--no-inline", "--show-lost-events"),
                       error);
  *cost = (struct cost){.recorder_cpu_ns = run->process.cpu_ns,
                        .client_cpu_ns = script.cpu_ns,
                        .recorder_peak_bytes = run->process.peak_rss_bytes + run->ring_bytes,
                        .client_peak_bytes = script.peak_rss_bytes};
  if (result == 0)
    result = count_file(text.text, perf_count_script, cost, error);
  return result < 0 ? result : count_file(data.text, perf_count_data, cost, error);
}

void perf_run_free(struct perf_run *run) {
  bench_process_free(&run->process);
}

int perf_probe(struct bench *bench, struct bench_table *table, struct error *error) {
  if (!program_is_installed("perf")) {
    bench_note(table, "perf is not installed, so there is nothing to compare with. It comes in "
                      "linux-perf or linux-tools.");
    return 0;
  }
  AUTO_BENCH_PROCESS struct bench_process idle = {.is_held = true}; // and never released
  AUTO_PERF_RUN struct perf_run run = {
      .hz = 99, .copy_bytes = KIB, .is_tuned = true, .build_id_folder = "build-ids"};
  int result = bench_start(bench, &idle, BENCH_COMMAND("true"), error);
  if (result == 0)
    result = perf_attach(bench, &run, idle.pid, error);
  if (result < 0 && result != -EINTR)
    bench_note(table, "perf does not work here, so there is nothing to compare with: %s",
               error->message);
  return result == -EINTR ? result : result == 0;
}
