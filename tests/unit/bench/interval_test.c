#include "bench/interval.h"

#include <criterion/criterion.h>
#include <math.h>

static double uniform(unsigned *seed) {
  return (rand_r(seed) + 0.5) / (RAND_MAX + 1.0);
}

// One run in ten meets another program, on either side of the pair.
static double noise(unsigned *seed) {
  double normal = sqrt(-2 * log(uniform(seed))) * cos(2 * M_PI * uniform(seed));
  return 3 * normal * (uniform(seed) < 0.1 ? 20 : 1);
}

Test(interval, nineteen_in_twenty_hold_the_truth_and_resolve_it_among_outliers) {
  unsigned seed = 1, holding = 0, resolved = 0;
  for (int run = 0; run < 1000; run++) {
    double differences[300];
    for (size_t i = 0; i < ARRAY_SIZE(differences); i++)
      differences[i] = 0.5 + noise(&seed);
    struct bench_interval interval = bench_interval_of(differences, ARRAY_SIZE(differences));
    holding += fabs(interval.estimate - 0.5) <= interval.margin;
    resolved += bench_interval_is_resolved(interval, 0.5);
  }
  cr_expect(holding >= 930 && holding <= 970, "%u", holding);
  cr_expect_geq(resolved, 900);
}

Test(interval, a_few_values_give_students_interval) {
  struct bench_interval three = bench_interval_of((double[]){-17, 3, 20}, 3);
  cr_expect_float_eq(three.estimate, 2, 1e-9);
  cr_expect_float_eq(three.margin, 4.303 * sqrt(343.0 / 3), 1e-6);
  cr_expect_not(bench_interval_is_resolved(three, 0.5));
  cr_expect_not(bench_interval_is_resolved(bench_interval_of((double[]){40}, 1), 0.5));
  cr_expect(bench_interval_is_resolved(bench_interval_of((double[]){40, 42, 45}, 3), 0.5));
}

Test(interval, a_change_comes_back_from_its_logarithm) {
  struct bench_interval logs = {bench_log_percent(300, 200), 0};
  cr_expect_float_eq(bench_interval_from_logs(logs).estimate, 50, 1e-9);
  cr_expect_float_eq(bench_log_percent(200, 300), -logs.estimate, 1e-9);
}
