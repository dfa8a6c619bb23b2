// `sonde bench` is made of suites. A suite runs its cases in interleaved rounds and records each
// figure in a table, under a row and a measure. The harness reduces the rounds to a median and a
// range, and writes them as text, Markdown, JSON and a plot.
//
//   static const struct bench_measure cpu = {"cpu_ms", "CPU", BENCH_MILLISECONDS};
//
//   static int run_case(struct bench *bench, size_t index, void *table, struct error *error) {
//     AUTO_BENCH_PROCESS struct bench_process process = {0};
//     int result = bench_run(bench, &process, BENCH_COMMAND(bench->sonde, names[index]), error);
//     if (result == 0)
//       bench_record(table, names[index], &cpu, (double)process.cpu_ns / 1e6);
//     return result;
//   }
//
//   static int run(struct bench *bench, struct error *error) {
//     struct bench_table *table = bench_table(bench, "queries", "The cost of asking");
//     return bench_rounds(bench, ARRAY_SIZE(names), run_case, table, error);
//   }
#pragma once

#include "base/error.h"
#include "bench/process.h"
#include "bench/results.h"
#include <limits.h>

// Limit: sampling rates. Past it: refused.
#define LIMIT_BENCH_RATES 8

struct bench {
  unsigned rounds;
  double seconds; // for how long one run of one case should measure; 1 unless the user says
  uint32_t rates_hz[LIMIT_BENCH_RATES];
  size_t rate_count;
  char *const *command;    // the user's own workload, or NULL
  const char *other_agent; // a build of sonded to compare with, or NULL

  char sonde[PATH_MAX], sonded[PATH_MAX];
  char scratch[PATH_MAX]; // a private folder, emptied after each suite

  // The harness's own.
  const struct interrupts *interrupts;
  struct bench_results results;
  const char *suite_name;
  bool shows_progress, prints_text;
  struct bench_table **unshown;
  unsigned agent_count;
  double workload_units_per_second;
};

struct bench_suite {
  const char *name;
  const char *summary; // one line for `sonde bench --list`
  // Returns 0 or a negative errno. What cannot be measured on this machine is no failure: say why
  // with bench_note, and measure the rest.
  int (*run)(struct bench *bench, struct error *error);
  bool is_long; // and so not part of `all`
};

// Adds a table, which the harness owns. `key` names it in JSON. Both texts are copied.
struct bench_table *bench_table(struct bench *bench, const char *key, const char *title_format, ...)
    PRINTF_LIKE(3);

// Declares the tables so far complete, so that the user sees them before the suite ends.
void bench_show(struct bench *bench);

typedef int bench_case(struct bench *bench, size_t index, void *context, struct error *error);

// Runs cases 0 to `count` - 1 once in each round, until one fails. The first round goes in order,
// and each later one starts one case further on, so that drift favours none.
int bench_rounds(struct bench *bench, size_t count, bench_case *run_case, void *context,
                 struct error *error);

// Replaces the progress line, if there is a terminal. bench_rounds does so by itself.
void bench_progress(const struct bench *bench, const char *format, ...) PRINTF_LIKE(2);

struct bench_path {
  char text[PATH_MAX + NAME_MAX + 2];
};

// A name in the scratch folder. Keep the structure for as long as its text is in use.
struct bench_path bench_path(const struct bench *bench, const char *name_format, ...)
    PRINTF_LIKE(2);
// Removes a file or folder of the scratch folder, if it is there.
void bench_remove(const struct bench *bench, const char *name);
// 0 if there is no such file.
uint64_t bench_file_size(const char *path);

// A single-threaded command that computes: sqlite3 on a heavy query, or else a built-in program.
struct bench_workload {
  const char *name;
  const char *arguments[8]; // ends with NULL, and points into this structure
  char text[640];
};

// Sizes the command to about `seconds` of CPU time. The first call takes a moment.
int bench_workload(struct bench *bench, double seconds, struct bench_workload *workload,
                   struct error *error);
