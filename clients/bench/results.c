#include "bench/results.h"

#include "base/array.h"
#include "base/text.h"
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool row_find_or_add(struct bench_table *table, const char *name, size_t *row) {
  AUTO_FREE char *copy = strdup(name);
  if (!copy)
    return false;
  text_make_printable(copy);
  for (*row = 0; *row < table->row_count; ++*row)
    if (strcmp(table->rows[*row], copy) == 0)
      return true;
  if (ARRAY_RESERVE(table->rows, table->row_capacity, table->row_count + 1) < 0)
    return false;
  table->rows[table->row_count++] = copy;
  copy = NULL;
  return true;
}

static size_t cell_index(const struct bench_table *table, size_t row,
                         const struct bench_measure *measure) {
  size_t index = 0;
  while (index < table->cell_count &&
         (table->cells[index].row != row || table->cells[index].measure != measure))
    index++;
  return index;
}

const struct bench_cell *bench_cell_at(const struct bench_table *table, size_t row,
                                       const struct bench_measure *measure) {
  size_t index = cell_index(table, row, measure);
  return index < table->cell_count ? &table->cells[index] : NULL;
}

static struct bench_cell *cell_append(struct bench_table *table, const char *row_name,
                                      const struct bench_measure *measure, double value) {
  size_t row;
  if (!row_find_or_add(table, row_name, &row) ||
      ARRAY_RESERVE(table->cells, table->cell_capacity, table->cell_count + 1) < 0)
    return NULL;
  size_t index = cell_index(table, row, measure);
  struct bench_cell *cell = &table->cells[index];
  if (index == table->cell_count)
    *cell = (struct bench_cell){row, measure};
  if (ARRAY_RESERVE(cell->values, cell->capacity, cell->count + 1) < 0)
    return NULL;
  cell->values[cell->count++] = value;
  table->cell_count += index == table->cell_count;
  return cell;
}

void bench_record(struct bench_table *table, const char *row, const struct bench_measure *measure,
                  double value) {
  if (isfinite(value) && !table->failed)
    table->failed = !cell_append(table, row, measure, value);
}

void bench_record_at_most(struct bench_table *table, const char *row,
                          const struct bench_measure *measure, double value, double target) {
  table->is_list = true;
  if (!isfinite(value) || table->failed)
    return;
  struct bench_cell *cell = cell_append(table, row, measure, value);
  table->failed = !cell;
  if (cell) {
    cell->has_target = true;
    cell->target = target;
  }
}

void bench_note(struct bench_table *table, const char *format, ...) {
  char note[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(note, sizeof note, format, arguments);
  va_end(arguments);
  text_make_printable(note);
  size_t size = strlen(note);
  for (const char *line = buffer_text(&table->notes); *line; line += strcspn(line, "\n") + 1)
    if (strncmp(line, note, size) == 0 && line[size] == '\n')
      return;
  buffer_printf(&table->notes, "%s\n", note);
  table->failed |= table->notes.failed;
}

static int compare_values(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

struct bench_summary bench_summarize(double *values, size_t count) {
  qsort(values, count, sizeof *values, compare_values);
  return (struct bench_summary){(values[(count - 1) / 2] + values[count / 2]) / 2, values[0],
                                values[count - 1]};
}

struct bench_summary bench_cell_summary(const struct bench_cell *cell) {
  AUTO_FREE double *copy = calloc(cell->count, sizeof *copy);
  // Short of memory, the order of the rounds is the smaller loss.
  return bench_summarize(
      copy ? memcpy(copy, cell->values, cell->count * sizeof *copy) : cell->values, cell->count);
}

const struct bench_measure *bench_column(const struct bench_table *table, size_t column) {
  for (size_t i = 0; i < table->cell_count; i++) {
    size_t first = 0;
    while (table->cells[first].measure != table->cells[i].measure)
      first++;
    if (first == i && column-- == 0)
      return table->cells[i].measure;
  }
  return NULL;
}

struct bench_table *bench_results_add(struct bench_results *results) {
  struct bench_table **end = &results->first;
  while (*end)
    end = &(*end)->next;
  *end = calloc(1, sizeof **end);
  results->spare.failed |= !*end;
  return *end ? *end : &results->spare;
}

bool bench_results_failed(const struct bench_results *results) {
  bool failed = results->spare.failed;
  for (const struct bench_table *table = results->first; table; table = table->next)
    failed |= table->failed;
  return failed;
}

void bench_results_free(struct bench_results *results) {
  while (results->first) {
    struct bench_table *table = results->first;
    results->first = table->next;
    for (size_t i = 0; i < table->row_count; i++)
      free(table->rows[i]);
    for (size_t i = 0; i < table->cell_count; i++)
      free(table->cells[i].values);
    free(table->rows);
    free(table->cells);
    buffer_free(&table->notes);
    free(table);
  }
  buffer_free(&results->spare.notes);
}
