#include "bench/interval.h"

#include <criterion/criterion.h>
#include <math.h>

static double uniform(unsigned *seed) {
  return (rand_r(seed) + 0.5) / (RAND_MAX + 1.0);
}

static double normal(unsigned *seed) {
  double radius = sqrt(-2 * log(uniform(seed)));
  return radius * cos(2 * M_PI * uniform(seed));
}

// One run in ten meets another program, on either side of the pair.
static double noise(unsigned *seed) {
  double usual = 3 * normal(seed);
  return usual * (uniform(seed) < 0.1 ? 20 : 1);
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

// Each costs 2% in all, in turns that vary by 2%.
Test(interval, a_cost_that_comes_in_rare_bursts_is_counted_whole) {
  static const unsigned turns_a_burst[] = {10, 30, 100};
  unsigned seed = 1;
  for (size_t kind = 0; kind < ARRAY_SIZE(turns_a_burst); kind++) {
    unsigned holding = 0, every = turns_a_burst[kind];
    double sum = 0;
    for (int run = 0; run < 1000; run++) {
      double differences[300];
      for (size_t i = 0; i < ARRAY_SIZE(differences); i++)
        differences[i] = bench_change_percent(100 + 2 * normal(&seed) + (i % every ? 0 : 2 * every),
                                              100 + 2 * normal(&seed));
      struct bench_interval interval = bench_interval_of(differences, ARRAY_SIZE(differences));
      holding += fabs(interval.estimate - 2) <= interval.margin;
      sum += interval.estimate;
    }
    cr_expect_geq(holding, 930, "one in %u: %u", every, holding);
    cr_expect_float_eq(sum / 1000, 2, 0.1, "one in %u: %f", every, sum / 1000);
  }
}

Test(interval, bursts_are_told_from_outliers_on_both_sides) {
  unsigned seed = 1, holding = 0;
  for (int run = 0; run < 1000; run++) {
    double differences[1000];
    for (size_t i = 0; i < ARRAY_SIZE(differences); i++)
      differences[i] = noise(&seed) + (i % 10 ? 0 : 20);
    struct bench_interval interval = bench_interval_of(differences, ARRAY_SIZE(differences));
    holding += fabs(interval.estimate - 2) <= interval.margin;
  }
  cr_expect_geq(holding, 930);
}

Test(interval, a_change_is_as_large_in_either_direction) {
  cr_expect_float_eq(bench_change_percent(300, 200), 50, 1e-9);
  cr_expect_float_eq(bench_change_percent(200, 300), -50, 1e-9);
}
