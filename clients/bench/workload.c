// The programs that are profiled when the user names none.
#include "bench/harness.h"

#include "base/clock.h"
#include "base/sibling.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
  CALIBRATION_MS = 100,
};

// Time is linear in the units, and memory constant. Each unit formats, groups, sorts and joins.
#define QUERY                                                                                      \
  "CREATE TABLE t(k INTEGER PRIMARY KEY, v TEXT);"                                                 \
  "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i<200)"                      \
  " INSERT INTO t SELECT i, hex(i*2654435761) FROM n;"                                             \
  "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i<%" PRIu64 ")"              \
  " SELECT sum((SELECT length(group_concat(w)) FROM"                                               \
  " (SELECT printf('%%x-%%s', (a.k*i)%%61, substr(b.v,1,4)) AS w, count(*) AS c"                   \
  " FROM t a JOIN t b ON b.k=(a.k*i)%%200+1 WHERE a.v NOT LIKE '%%3939%%'"                         \
  " GROUP BY w ORDER BY c, w))) FROM n;"

static int compare_words(const void *left, const void *right) {
  return strcmp(left, right);
}

// Like the query, it spends its time at many depths of an optimized stock library: libc.
double bench_compute(uint64_t units, size_t word_count) {
  char words[BENCH_MOST_WORDS][32];
  double sum = 0;
  for (uint64_t unit = 0; unit < units; unit++) {
    for (uint64_t i = 0; i < word_count; i++)
      snprintf(words[i], sizeof words[i], "%g", (double)((unit + i) * 2654435761U % 100003) / 7);
    qsort(words, word_count, sizeof words[0], compare_words);
    for (size_t i = 0; i < word_count; i++)
      sum += strtod(words[i], NULL);
  }
  return sum;
}

int bench_work(uint64_t units) {
  return printf("%.0f\n", bench_compute(units, BENCH_MOST_WORDS)) < 0;
}

static void workload_fill(const struct bench *bench, uint64_t units,
                          struct bench_workload *workload) {
  if (program_is_installed("sqlite3")) {
    *workload = (struct bench_workload){
        "sqlite3", {"sqlite3", "-batch", "-init", "/dev/null", ":memory:", workload->text}};
    snprintf(workload->text, sizeof workload->text, QUERY, units);
  } else {
    *workload = (struct bench_workload){"the built-in workload",
                                        {bench->sonde, "bench", "--work", workload->text}};
    snprintf(workload->text, sizeof workload->text, "%" PRIu64, units);
  }
}

int bench_workload(struct bench *bench, double seconds, struct bench_workload *workload,
                   struct error *error) {
  for (uint64_t units = 128; bench->workload_units_per_second <= 0; units *= 4) {
    AUTO_BENCH_PROCESS struct bench_process process = {0};
    workload_fill(bench, units, workload);
    int result = bench_run(bench, &process, workload->arguments, error);
    if (result < 0)
      return result;
    if (process.cpu_ns >= CALIBRATION_MS * NS_PER_MS || units > UINT32_MAX)
      bench->workload_units_per_second = (double)units * 1e9 / (double)MAX(process.cpu_ns, 1U);
  }
  workload_fill(bench, (uint64_t)(seconds * bench->workload_units_per_second) + 1, workload);
  return 0;
}
