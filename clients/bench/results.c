#include "bench/results.h"

#include "base/array.h"
#include "base/text.h"
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// Rows keep their names in printable form.
static bool row_find(const struct bench_table *table, const char *name, size_t *row) {
  AUTO_FREE char *printable = strdup(name);
  if (printable)
    text_make_printable(printable);
  for (*row = 0; printable && *row < table->row_count; ++*row)
    if (strcmp(table->rows[*row], printable) == 0)
      return true;
  return false;
}

static bool row_find_or_add(struct bench_table *table, const char *name, size_t *row) {
  if (row_find(table, name, row))
    return true;
  *row = table->row_count;
  if (ARRAY_RESERVE(table->rows, table->row_capacity, *row + 1) < 0 ||
      !(table->rows[*row] = strdup(name)))
    return false;
  text_make_printable(table->rows[table->row_count++]);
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

void bench_set_target(struct bench_table *table, const char *row_name,
                      const struct bench_measure *measure, double target) {
  table->is_list = true;
  size_t row, index = table->cell_count;
  if (row_find(table, row_name, &row))
    index = cell_index(table, row, measure);
  if (index < table->cell_count) {
    table->cells[index].has_target = true;
    table->cells[index].target = target;
  }
}

void bench_record_at_most(struct bench_table *table, const char *row,
                          const struct bench_measure *measure, double value, double target) {
  bench_record(table, row, measure, value);
  bench_set_target(table, row, measure, target);
}

void bench_record_differences(struct bench_table *table, const char *row,
                              const struct bench_measure *measure, double *differences,
                              size_t count) {
  if (!count || table->failed)
    return;
  struct bench_cell *cell =
      cell_append(table, row, measure, bench_interval_of(differences, count).estimate);
  table->failed = !cell || ARRAY_RESERVE(cell->differences, cell->difference_capacity,
                                         cell->difference_count + count) < 0;
  if (table->failed)
    return;
  memcpy(cell->differences + cell->difference_count, differences, count * sizeof *differences);
  cell->difference_count += count;
  bench_note(table, "The ± of \"%s\" is a 95%% confidence interval.", measure->label);
}

struct bench_interval bench_cell_interval(const struct bench_cell *cell) {
  return bench_interval_of(cell->differences, cell->difference_count);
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

struct bench_summary bench_summarize(double *values, size_t count) {
  bench_sort(values, count);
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
    for (size_t i = 0; i < table->cell_count; i++) {
      free(table->cells[i].values);
      free(table->cells[i].differences);
    }
    free(table->rows);
    free(table->cells);
    buffer_free(&table->notes);
    free(table);
  }
  buffer_free(&results->spare.notes);
}
