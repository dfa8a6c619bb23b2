#include "bench/recorder_run.h"

#include "base/clock.h"
#include "base/file.h"
#include "bench/stats.h"
#include "recorder/history.h"
#include "recorder/recorders.h"
#include <dirent.h>
#include <errno.h>
#include <stdio.h>

int recorder_run_start(struct bench *bench, struct recorder_run *run, struct error *error) {
  run->bench = bench;
  snprintf(run->state_name, sizeof run->state_name, "state-%u", bench->agent_count);
  struct bench_path state = bench_path(bench, "%s", run->state_name);
  const char *const *arguments =
      BENCH_COMMAND("--state-dir", state.text, "--state-size", run->state_size);
  int result = bench_agent_start(bench, &run->agent, run->state_size ? arguments : NULL, error);
  if (result < 0)
    return result;
  run->settings.has_target = true;
  sonde_Recorder started;
  struct client_call call = {"recorder",
                             sonde_RecorderMethod_RECORDER_START,
                             sonde_RecorderStart_fields,
                             sonde_Recorder_fields,
                             .request = &run->settings,
                             &started};
  result = client_call(run->agent.client, &call);
  *error = call.error;
  return result;
}

void recorder_run_free(struct recorder_run *run) {
  bench_agent_free(&run->agent);
  if (run->bench)
    bench_remove(run->bench, run->state_name);
}

uint64_t recorder_run_cpu_ns(const struct recorder_run *run) {
  pid_t pid = run->agent.process.pid;
  char children[KIB] = "", stat[KIB] = "", *next = children;
  file_read_text(children, sizeof children, "/proc/%d/task/%d/children", pid, pid);
  file_read_text(stat, sizeof stat, "/proc/%d/stat", pid);
  // Helpers come and go. Those that have gone count only in whole ticks.
  unsigned long user = 0, kernel = 0;
  sscanf(strrchr(stat, ')') ?: "", ") %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lu %lu",
         &user, &kernel);
  uint64_t cpu_ns = bench_cpu_ns(pid) + (user + kernel) * NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK);
  for (pid_t child; (child = (pid_t)strtol(next, &next, 10));)
    cpu_ns += bench_cpu_ns(child);
  return cpu_ns;
}

uint64_t recorder_run_memory_bytes(const struct recorder_run *run) {
  return bench_status_number(run->agent.process.pid, "VmRSS") * KIB +
         bench_ring_bytes(run->agent.process.pid);
}

unsigned recorder_run_descriptors(const struct recorder_run *run) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%d/fd", run->agent.process.pid);
  unsigned count = 0;
  DIR *folder = opendir(path);
  for (const struct dirent *entry; folder && (entry = readdir(folder));)
    count += entry->d_name[0] != '.';
  if (folder)
    closedir(folder);
  return count;
}

int recorder_run_describe(struct recorder_run *run, sonde_Recorder *recorder, struct error *error) {
  CLEANUP(recorders_free) struct recorders recorders = {0};
  int result = recorders_list(run->agent.client, &recorders, error);
  if (result < 0 || !recorders.count)
    return result < 0 ? result : ERROR(error, -ENOENT, "the recorder is gone");
  *recorder = recorders.all[0];
  return 0;
}

int recorder_run_dump(const struct recorder_run *run, uint64_t from_unix_ns, uint64_t to_unix_ns,
                      struct dumped *dumped, struct error *error) {
  struct client *client = NULL;
  CLEANUP(history_free) struct history history = {0};
  struct history_request request = {{.from_unix_ns = from_unix_ns, to_unix_ns}};
  int result = client_connect(run->agent.address, NULL, &client, error);
  if (result == 0)
    result = history_fetch(client, &request, &history, error);
  client_close(client);
  if (result < 0)
    return result;
  AUTO_BENCH_STATS json_object *stats = json_tokener_parse(buffer_text(&history.statistics));
  if (!stats)
    return ERROR(error, -ENOMEM, "out of memory");
  double truncated_share =
      (double)bench_stats_number(stats, "truncated") / (double)bench_stats_number(stats, "samples");
  *dumped = (struct dumped){
      bench_stats_number(stats, "target_cpu_ns"), 100 - 100 * truncated_share,
      json_object_array_length(json_object_object_get(stats, "unreadable_modules"))};
  return 0;
}
