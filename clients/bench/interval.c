#include "bench/interval.h"

#include <math.h>

static int compare_values(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

void bench_sort(double *values, size_t count) {
  qsort(values, count, sizeof *values, compare_values);
}

// The 97.5th percentile of Student's t.
static double t_quantile(size_t degrees) {
  static const double first[] = {INFINITY, 12.706, 4.303, 3.182, 2.776, 2.571};
  double n = (double)degrees;
  return degrees < ARRAY_SIZE(first) ? first[degrees] : 1.96 + 2.372 / n + 3.3 / (n * n);
}

// Other programs make outliers on both sides alike, and a profiler's bursts only on the high one.
// So the low outliers say how many may go, and if they cannot explain the high ones, none does.
static size_t count_to_trim(const double *sorted, size_t count) {
  size_t most = count / 5, low = 0, high = 0;
  // Nearly four standard deviations from the middle.
  double first = sorted[most], last = sorted[count - 1 - most], reach = 1.75 * (last - first);
  while (sorted[low] < first - reach)
    low++;
  while (sorted[count - 1 - high] > last + reach)
    high++;
  bool has_bursts = (double)high > (double)low + 3 * sqrt(2 * (double)low);
  return has_bursts ? 0 : MIN(3 * (low - (low > 0)), most);
}

// The error of a trimmed mean comes from the winsorized values (Tukey and McLaughlin).
struct bench_interval bench_interval_of(double *differences, size_t count) {
  bench_sort(differences, count);
  size_t trimmed = count_to_trim(differences, count), kept = count - 2 * trimmed;
  double low = differences[trimmed], high = differences[count - 1 - trimmed], sum = 0, squares = 0;
  for (size_t i = trimmed; i < count - trimmed; i++)
    sum += differences[i];
  if (kept < 2)
    return (struct bench_interval){sum, INFINITY};
  double winsorized_mean = (sum + (double)trimmed * (low + high)) / (double)count;
  for (size_t i = 0; i < count; i++)
    squares += pow(fmin(fmax(differences[i], low), high) - winsorized_mean, 2);
  return (struct bench_interval){
      sum / (double)kept, t_quantile(kept - 1) * sqrt(squares / (double)(kept * (kept - 1)))};
}

bool bench_interval_is_resolved(struct bench_interval interval, double resolution) {
  return interval.margin <= fmax(resolution, fabs(interval.estimate) / 2);
}

double bench_change_percent(double with, double without) {
  return 100 * (with - without) / fmin(with, without);
}
