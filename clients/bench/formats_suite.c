// Reading, writing, filtering and comparing profiles, beside the tools that do the same.
#include "base/clock.h"
#include "base/hash.h"
#include "base/sibling.h"
#include "bench/suite.h"
#include "formats/output.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
  LARGE_SAMPLES_A_SECOND = 100000, // of --duration
  SIZE_STEP = 10,
  FUNCTIONS = 5000,
  THREADS = 8,
  MOST_ARGUMENTS = 8,
};

// In an argument, a leading @ stands for the path of the input without its extension.
static const struct job {
  const char *name;
  const char *ours[MOST_ARGUMENTS], *peer[MOST_ARGUMENTS];
} jobs[] = {
    {"read folded (wc -w)", {"report", "@.folded"}, {"wc", "-w", "@.folded"}},
    {"read pprof (pprof -top)", {"report", "@.pb.gz"}, {"go", "tool", "pprof", "-top", "@.pb.gz"}},
    {"read .sonde", {"report", "@.sonde"}},
    {"read page", {"report", "@.html"}},
    {"read speedscope", {"report", "@.speedscope.json"}},
    {"read Firefox", {"report", "@.firefox.json"}},
    {"pprof to pprof (pprof -proto)",
     {"report", "@.pb.gz", "-o", "@.out.pb.gz"},
     {"go", "tool", "pprof", "-proto", "@.pb.gz"}},
    {".sonde to folded", {"report", "@.sonde", "-o", "-"}},
    {".sonde to page", {"report", "@.sonde", "-o", "@.out.html"}},
    {".sonde to SVG", {"report", "@.sonde", "-o", "@.out.svg"}},
    {".sonde to .sonde", {"report", "@.sonde", "-o", "@.out.sonde"}},
    {".sonde to speedscope", {"report", "@.sonde", "-o", "@.out.speedscope.json"}},
    {".sonde to Firefox", {"report", "@.sonde", "-o", "@.out.firefox.json"}},
    {"--focus (pprof -focus)",
     {"report", "@.pb.gz", "--focus", "step_1"},
     {"go", "tool", "pprof", "-top", "-focus=step_1", "@.pb.gz"}},
    {"--callers (pprof -peek)",
     {"report", "@.pb.gz", "--callers", "step_0$"},
     {"go", "tool", "pprof", "-peek=step_0$", "@.pb.gz"}},
    {"diff (pprof -base)",
     {"diff", "@.pb.gz", "@.pb.gz"},
     {"go", "tool", "pprof", "-top", "-base", "@.pb.gz", "@.pb.gz"}},
};

static const struct bench_measure small_cpu = {"small_cpu_ms", "CPU, a tenth", BENCH_MILLISECONDS},
                                  cpu = {"cpu_ms", "CPU", BENCH_MILLISECONDS},
                                  memory = {"peak_memory_mib", "memory", BENCH_MIB},
                                  cpu_growth = {"cpu_growth", "CPU over a tenth's", BENCH_RATIO},
                                  memory_growth = {"memory_growth", "memory over a tenth's",
                                                   BENCH_RATIO},
                                  peer_cpu = {"peer_cpu_ms", "peer's CPU", BENCH_MILLISECONDS},
                                  peer_ratio = {"peer_ratio", "peer's over sonde's", BENCH_RATIO};

struct input {
  struct bench_path stem;
  uint64_t samples;
};

struct files {
  struct bench_table *table;
  struct input small, large;
};

// A walk down a call graph in which each function has three callees, one of them the usual one.
static uint32_t add_random_stack(struct profile *profile, const uint32_t *locations,
                                 uint64_t seed) {
  uint32_t stack = PROFILE_NONE;
  for (uint64_t function = 0, depth = 10 + hash_u64(seed) % 30; depth--;) {
    stack = profile_add_stack(profile, stack, locations[function]);
    seed = hash_u64(seed + 1);
    function = hash_u64(3 * function + 1 + (seed % 32 < 2 ? 1 + seed % 32 : 0)) % FUNCTIONS;
  }
  return stack;
}

// In a child, so that the benchmark's own memory stays out of what it measures.
static int write_input(void *context) {
  const struct input *input = context;
  AUTO_PROFILE struct profile *profile = profile_new();
  if (!profile)
    return EXIT_FAILURE;
  profile_set_info(profile,
                   &(struct profile_info){"example", .time_name = "cpu", .period_ns = NS_PER_MS});
  profile_keep_times(profile, PROFILE_TIMES_EXACT);
  uint32_t mapping = profile_add_mapping(profile, &(struct profile_mapping){"/example"}),
           locations[FUNCTIONS];
  for (uint32_t i = 0; i < FUNCTIONS; i++) {
    char name[64];
    snprintf(name, sizeof name, "example::part_%u::step_%u", i % 50, i);
    struct profile_line line = {
        profile_add_function(profile, &(struct profile_function){name, .file = "example.cc"}),
        i + 1};
    locations[i] = profile_add_location(
        profile, &(struct profile_location){mapping, 16 * (i + 1ULL), &line, 1});
  }
  for (uint64_t i = 0; i < input->samples; i++) {
    uint32_t tid = (uint32_t)(1 + i % THREADS);
    struct profile_sample sample = {
        profile_add_thread(profile, &(struct profile_thread){"[unnamed]", 1, tid}),
        add_random_stack(profile, locations, i << 8), "", 1, NS_PER_MS};
    profile_add_timed(profile, (struct timed_sample){sample, i / THREADS * NS_PER_MS});
  }
  static const char *const extensions[] = {".folded", ".pb.gz",           ".sonde",
                                           ".html",   ".speedscope.json", ".firefox.json"};
  int result = 0;
  struct error error;
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(extensions); i++) {
    struct bench_path path;
    struct output_file *file = NULL;
    snprintf(path.text, sizeof path.text, "%s%s", input->stem.text, extensions[i]);
    result = output_file_open(path.text, &file, &error)
                 ?: profile_write(profile, profile_format_for(path.text, &error), file, &error);
    output_file_free(file);
  }
  if (result < 0)
    fprintf(stderr, "%s\n", error.message);
  return result < 0;
}

// `program` may be NULL, if the words begin with one.
static int run_on(struct bench *bench, const char *program, const char *const *words,
                  const struct input *input, struct bench_process *process, struct error *error) {
  struct bench_path paths[MOST_ARGUMENTS];
  const char *arguments[MOST_ARGUMENTS + 2] = {program};
  for (size_t i = 0; i < MOST_ARGUMENTS && words[i]; i++) {
    snprintf(paths[i].text, sizeof paths[i].text, "%s%s", input->stem.text, words[i] + 1);
    arguments[i + !!program] = words[i][0] == '@' ? paths[i].text : words[i];
  }
  return bench_run(bench, process, arguments, error);
}

static void record_pair(struct bench_table *table, const char *row,
                        const struct bench_process *ours, const struct bench_process *peer) {
  bench_record(table, row, &cpu, (double)ours->cpu_ns / 1e6);
  bench_record(table, row, &memory, (double)ours->peak_rss_bytes / MIB);
  if (!peer->cpu_ns)
    return;
  bench_record(table, row, &peer_cpu, (double)peer->cpu_ns / 1e6);
  bench_record(table, row, &peer_ratio, (double)peer->cpu_ns / (double)ours->cpu_ns);
}

static int run_job(struct bench *bench, size_t index, void *context, struct error *error) {
  const struct files *files = context;
  const struct job *job = &jobs[index];
  AUTO_BENCH_PROCESS struct bench_process small = {0}, large = {0}, peer = {0};
  int result = run_on(bench, bench->sonde, job->ours, &files->small, &small, error)
                   ?: run_on(bench, bench->sonde, job->ours, &files->large, &large, error);
  if (result == 0 && job->peer[0] && program_is_installed(job->peer[0]))
    result = run_on(bench, NULL, job->peer, &files->large, &peer, error);
  else if (job->peer[0])
    bench_note(files->table, "%s is not installed.", job->peer[0]);
  if (result < 0)
    return result;
  record_pair(files->table, job->name, &large, &peer);
  bench_record(files->table, job->name, &small_cpu, (double)small.cpu_ns / 1e6);
  bench_record(files->table, job->name, &cpu_growth, (double)large.cpu_ns / (double)small.cpu_ns);
  bench_record(files->table, job->name, &memory_growth,
               (double)large.peak_rss_bytes / (double)small.peak_rss_bytes);
  return 0;
}

static int report_captures(struct bench *bench, UNUSED size_t index, void *table,
                           struct error *error) {
  struct bench_path ours_path = bench_path(bench, "real.sonde"),
                    peer_path = bench_path(bench, "perf.data");
  AUTO_BENCH_PROCESS struct bench_process ours = {0}, peer = {0};
  int result = bench_run(bench, &ours, BENCH_COMMAND(bench->sonde, "report", ours_path.text), error)
                   ?: bench_run(bench, &peer,
                                BENCH_COMMAND("perf", "report", "--stdio", "-g", "none", "-i",
                                              peer_path.text),
                                error);
  if (result == 0)
    record_pair(table, "report (perf report)", &ours, &peer);
  return result;
}

static int record_workload(struct bench *bench, const char *const *recorder,
                           const struct bench_workload *workload, struct error *error) {
  const char *arguments[2 * MOST_ARGUMENTS + ARRAY_SIZE(workload->arguments)];
  size_t count = 0;
  while (*recorder)
    arguments[count++] = *recorder++;
  memcpy(arguments + count, workload->arguments, sizeof workload->arguments);
  AUTO_BENCH_PROCESS struct bench_process process = {0};
  return bench_run(bench, &process, arguments, error);
}

static int compare_with_perf(struct bench *bench, struct error *error) {
  struct bench_workload workload;
  int result = bench_workload(bench, bench->seconds, &workload, error);
  if (result < 0)
    return result;
  struct bench_table *table =
      bench_table(bench, "capture", "Listing the functions of %g s of %s at 9999 Hz",
                  bench->seconds, workload.name);
  struct bench_path ours = bench_path(bench, "real.sonde"), peer = bench_path(bench, "perf.data");
  result =
      record_workload(bench,
                      BENCH_COMMAND("perf", "record", "-g", "-F", "9999", "--no-buildid-cache",
                                    "-o", peer.text, "--"),
                      &workload, error)
          ?: record_workload(
                 bench, BENCH_COMMAND(bench->sonde, "record", "-F", "9999", "-o", ours.text, "--"),
                 &workload, error);
  if (result < 0 && result != -EINTR) {
    bench_note(table, "The captures cannot be made here: %s", error->message);
    return 0;
  }
  bench_note(table, "perf has frame-pointer stacks, its cheapest, and names them as it reads.");
  return result ?: bench_rounds(bench, 1, report_captures, table, error);
}

static int run(struct bench *bench, struct error *error) {
  uint64_t samples = MAX((uint64_t)(bench->seconds * LARGE_SAMPLES_A_SECOND), (uint64_t)SIZE_STEP);
  struct files files = {
      bench_table(bench, "files",
                  "A made-up profile of %llu samples, 25 frames deep, and a tenth of it",
                  (unsigned long long)samples),
      {bench_path(bench, "small"), samples / SIZE_STEP},
      {bench_path(bench, "large"), samples}};
  AUTO_BENCH_PROCESS struct bench_process small = {.function = write_input,
                                                   .context = &files.small},
                                          large = {.function = write_input,
                                                   .context = &files.large};
  return bench_run(bench, &small, BENCH_COMMAND("writer"), error)
             ?: bench_run(bench, &large, BENCH_COMMAND("writer"), error)
             ?: bench_rounds(bench, ARRAY_SIZE(jobs), run_job, &files, error)
             ?: compare_with_perf(bench, error);
}

const struct bench_suite formats_suite = {"formats", "report and diff beside pprof and perf report",
                                          run};
