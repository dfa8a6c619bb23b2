// What the suites have measured: tables whose cells hold one value for each round.
#pragma once

#include "base/buffer.h"
#include "bench/interval.h"

enum bench_unit {
  BENCH_COUNT,
  BENCH_PERCENT,
  BENCH_RATIO,
  BENCH_PER_SECOND,
  BENCH_SECONDS,
  BENCH_MILLISECONDS,
  BENCH_MICROSECONDS,
  BENCH_NANOSECONDS,
  BENCH_BYTES,
  BENCH_MIB,
  BENCH_MIB_PER_SECOND,
};

// A column. It must outlive the run: make it static.
struct bench_measure {
  const char *key;   // in JSON, with the unit last: "peak_memory_mib"
  const char *label; // short, and without the unit: "peak memory"
  enum bench_unit unit;
  double resolution; // for bench_record_differences: the margin that is fine enough
};

struct bench_cell {
  size_t row;
  const struct bench_measure *measure;
  double *values;
  size_t count, capacity;
  double *differences; // of all rounds, if the figure has an interval
  size_t difference_count, difference_capacity;
  bool has_target;
  double target; // the most that the median should be
};

// Rows and columns stand in the order in which they were first recorded.
struct bench_table {
  struct bench_table *next;
  const char *suite;
  char key[64], title[256];
  char **rows;
  size_t row_count, row_capacity;
  struct bench_cell *cells;
  size_t cell_count, cell_capacity;
  struct buffer notes; // one on each line
  bool is_list;        // shown with a line for each cell, as suits rows that share no measure
  bool failed;         // out of memory
};

// Adds this round's value to a cell. `row` is copied. A value that is not finite, such as a ratio
// to nothing, is left out.
void bench_record(struct bench_table *table, const char *row, const struct bench_measure *measure,
                  double value);
// The same for a figure that is shown beside its target, as met or missed. Makes the table a list.
void bench_record_at_most(struct bench_table *table, const char *row,
                          const struct bench_measure *measure, double value, double target);
// For a figure with an interval, which is taken over the differences of all rounds. Sorts them.
void bench_record_differences(struct bench_table *table, const char *row,
                              const struct bench_measure *measure, double *differences,
                              size_t count);
// Gives a target to the cell that was recorded there, if any.
void bench_set_target(struct bench_table *table, const char *row,
                      const struct bench_measure *measure, double target);
// A sentence under the table. One that is already there is not repeated.
void bench_note(struct bench_table *table, const char *format, ...) PRINTF_LIKE(2);

struct bench_summary {
  double median, lowest, highest;
};

// Sorts the values, of which there must be at least one.
struct bench_summary bench_summarize(double *values, size_t count);
// The cell's values keep the order of the rounds.
struct bench_summary bench_cell_summary(const struct bench_cell *cell);
// Of a cell that has differences.
struct bench_interval bench_cell_interval(const struct bench_cell *cell);
// NULL if nothing was recorded there.
const struct bench_cell *bench_cell_at(const struct bench_table *table, size_t row,
                                       const struct bench_measure *measure);
// The measure of a column, or NULL past the last.
const struct bench_measure *bench_column(const struct bench_table *table, size_t column);

// Zeroed is empty.
struct bench_results {
  struct bench_table *first;
  struct bench_table spare; // handed out, marked as failed, when out of memory
  char machine[384];
  unsigned rounds;
};

struct bench_table *bench_results_add(struct bench_results *results);
bool bench_results_failed(const struct bench_results *results);
void bench_results_free(struct bench_results *results);
