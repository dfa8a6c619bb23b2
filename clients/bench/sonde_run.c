#include "bench/sonde_run.h"

#include "base/array.h"
#include "base/clock.h"
#include "bench/stats.h"
#include "capture/quality.h"
#include "proto/tally.h"
#include <errno.h>
#include <stdio.h>

enum {
  WARM_UP_MS = 30
};

int sonde_attach(struct bench *bench, struct sonde_run *run, pid_t pid, struct error *error) {
  char host[160], hz[16], target[16], duration[40];
  snprintf(host, sizeof host, "--host=%s", run->address ? run->address : "");
  snprintf(hz, sizeof hz, "%u", run->hz);
  snprintf(target, sizeof target, "%d", pid);
  snprintf(duration, sizeof duration, "--duration=%.3f", run->seconds);
  struct bench_path folded = bench_path(bench, "%u.folded", run->number);
  struct bench_path stats = bench_path(bench, "%u.json", run->number);
  const char *arguments[18] = {bench->sonde};
  size_t count = 1;
  if (run->address)
    arguments[count++] = host;
  const char *always[] = {"record", "-F",        hz,        "-p",      target,
                          "-o",     folded.text, "--stats", stats.text};
  for (size_t i = 0; i < ARRAY_SIZE(always); i++)
    arguments[count++] = always[i];
  if (run->seconds > 0)
    arguments[count++] = duration;
  if (run->source) {
    arguments[count++] = "--source";
    arguments[count++] = run->source;
  }
  run->process.counts_helpers = !run->address;
  if (run->skips_inlined)
    arguments[count] = "--no-inline";
  int result = bench_start(bench, &run->process, arguments, error);
  return result < 0 ? result : bench_wait_for_log(bench, &run->process, "sampling pid", error);
}

int sonde_finish(struct bench *bench, struct sonde_run *run, struct cost *cost,
                 struct error *error) {
  struct bench_path path = bench_path(bench, "%u.json", run->number);
  AUTO_BENCH_STATS json_object *stats = NULL;
  int result = bench_wait(bench, &run->process, error);
  if (result < 0 || (result = bench_stats_read(path.text, &stats, error)) < 0)
    return result;
  *cost = (struct cost){
      .samples = bench_stats_number(stats, "samples"),
      .whole_samples =
          bench_stats_number(stats, "samples") - bench_stats_number(stats, "truncated"),
      .lost_samples = bench_stats_number(stats, "lost"),
      .sample_bytes = bench_stats_number(stats, "wire_bytes"),
      .recorder_cpu_ns = bench_stats_number(stats, "agent_cpu_ns"),
      .client_cpu_ns = run->process.cpu_ns,
      .recorder_peak_bytes = bench_stats_number(stats, "agent_peak_rss_bytes"),
      .client_peak_bytes = run->process.peak_rss_bytes,
      .longest_stall_ns = bench_stats_number(stats, "longest_stall_ns"),
  };
  return 0;
}

void sonde_run_free(struct sonde_run *run) {
  bench_process_free(&run->process);
}

static int work_in_kernel(void *context UNUSED) {
  while (clock_cpu_ns() < WARM_UP_MS * NS_PER_MS) // a system call
    continue;
  return 0;
}

int sonde_warm_cache(struct bench *bench, struct error *error) {
  AUTO_BENCH_PROCESS struct bench_process target = {.is_held = true, .function = work_in_kernel};
  AUTO_SONDE_RUN struct sonde_run run = {.hz = 999};
  int result = bench_start(bench, &target, BENCH_COMMAND("the warm-up"), error);
  if (result == 0)
    result = sonde_attach(bench, &run, target.pid, error);
  if (result < 0)
    return result;
  bench_release(&target);
  return bench_wait(bench, &run.process, error);
}

struct milestone {
  uint64_t samples, bytes;
};

struct watch {
  struct recording recording;
  struct milestone *milestones; // after each frame of the stream
  size_t count, capacity;
};

static void watch_free(struct watch *watch) {
  recording_free(&watch->recording);
  free(watch->milestones);
}

static int watch_received(void *context, const uint8_t *data, size_t size) {
  struct watch *watch = context;
  int result = recording_feed(&watch->recording, data, size);
  if (result < 0 || ARRAY_RESERVE(watch->milestones, watch->capacity, watch->count + 1) < 0)
    return result < 0 ? result : -ENOMEM;
  uint64_t before = watch->count ? watch->milestones[watch->count - 1].bytes : 0;
  watch->milestones[watch->count++] =
      (struct milestone){watch->recording.sample_count, before + FRAME_HEADER_BYTES + size};
  return 0;
}

static struct cost second_half(const struct watch *watch) {
  struct milestone middle = {0}, end = watch->count ? watch->milestones[watch->count - 1] : middle;
  for (size_t i = 0; i < watch->count && watch->milestones[i].samples <= end.samples / 2; i++)
    middle = watch->milestones[i];
  return (struct cost){.samples = end.samples - middle.samples,
                       .sample_bytes = end.bytes - middle.bytes};
}

int sonde_watch(struct bench *bench, struct bench_agent *agent, struct bench_process *target,
                sonde_ProfileRequest request, struct cost *whole, struct cost *steady,
                struct error *error) {
  CLEANUP(watch_free) struct watch watch = {0};
  request.has_target = true;
  request.target.pids[request.target.pids_count++] = (uint32_t)target->pid;
  sonde_ProfileStarted started;
  sonde_ProfileTotals totals = {0};
  struct client_call call = {.service = "sampler",
                             .method = sonde_ProfileMethod_PROFILE_METHOD_START,
                             .request_type = sonde_ProfileRequest_fields,
                             .request = &request,
                             .reply_type = sonde_ProfileStarted_fields,
                             .reply = &started,
                             .end_type = sonde_ProfileTotals_fields,
                             .end = &totals,
                             .received = watch_received,
                             .context = &watch};
  client_give_up_on(agent->client, &bench->interrupts->signal);
  client_start(agent->client, &call);
  if (client_wait_for_reply(agent->client, &call) == 0) {
    bench_release(target);
    client_wait(agent->client, &call);
  }
  if (call.result < 0)
    return bench->interrupts->signal ? ERROR(error, -EINTR, "interrupted")
                                     : ERROR(error, call.result, "%s", call.error.message);
  *whole = (struct cost){
      .samples = totals.delivered,
      .whole_samples = totals.delivered - tallies_sum(totals.truncated, totals.truncated_count),
      .lost_samples = tallies_sum(totals.lost, totals.lost_count),
      .recorder_cpu_ns = totals.agent_cpu_ns,
      .recorder_peak_bytes = totals.agent_peak_rss_bytes,
      .longest_stall_ns = totals.longest_stall_ns,
  };
  *steady = second_half(&watch);
  return 0;
}
