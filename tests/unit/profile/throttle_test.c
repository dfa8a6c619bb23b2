#include "base/clock.h"
#include "profile/throttle.h"
#include <criterion/criterion.h>

#define PERIOD_NS UINT64_C(100000)

static struct throttle throttle;

static void begin(void) {
  sonde_ProfileStarted description = {.hz = 10000, .period_ns = PERIOD_NS, .weight_is_time = true};
  throttle_init(&throttle, 1000, &description, true);
}

static void end(void) {
  throttle_free(&throttle);
}

TestSuite(throttle, .init = begin, .fini = end);

static double total_of(unsigned count, uint32_t cpu, uint64_t weight) {
  double total = 0;
  while (count--)
    total += throttle_choose(&throttle, cpu, weight);
  return total;
}

Test(throttle, threads_that_take_turns_keep_their_shares_and_their_sum) {
  throttle.slowdown = 10;
  double totals[2] = {0};
  for (unsigned i = 0; i < 100000; i++)
    totals[i % 2] += total_of(1, 0, PERIOD_NS);
  cr_assert_float_eq(totals[0] + totals[1], 100000, 10);
  cr_assert_float_eq(totals[0], 50000, 2500);
}

Test(throttle, samples_of_any_period_stand_for_their_time) {
  cr_assert_eq(total_of(100, 0, PERIOD_NS), 100);
  cr_assert_eq(total_of(1, 0, 64 * PERIOD_NS), 64);
  cr_assert_float_eq(total_of(6400, 0, PERIOD_NS / 64), 100, 1.5);
  cr_assert_float_eq(total_of(10000, 0, PERIOD_NS * 3 / 2), 15000, 300);
}

Test(throttle, a_program_with_the_captures_period_is_seen_evenly) {
  uint64_t period_ns = throttle_period_ns(&throttle, UINT64_MAX);
  double tenths[10] = {0};
  for (uint64_t time_ns = 0; time_ns < 100000 * PERIOD_NS; time_ns += period_ns)
    tenths[time_ns % PERIOD_NS * 10 / PERIOD_NS] += total_of(1, 0, period_ns);
  // At worst the period comes back to the same 25 places.
  for (size_t i = 0; i < ARRAY_SIZE(tenths); i++)
    cr_assert_float_eq(tenths[i], 10000, 2500);
}

Test(throttle, a_slowdown_lengthens_the_period_up_to_a_limit) {
  throttle.slowdown = 100;
  cr_assert_float_eq((double)throttle_period_ns(&throttle, UINT64_MAX) / PERIOD_NS, 62, 1);
  cr_assert_float_eq((double)throttle_period_ns(&throttle, 9 * PERIOD_NS) / PERIOD_NS, 7.75, 0.1);
}

Test(throttle, only_samples_dropped_in_a_rest_are_made_up_for_and_on_their_own_cpu) {
  cr_assert_eq(throttle_make_up(&throttle, 1, 1000, NS_PER_S), 1000);
  throttle.rest_until_ns = NS_PER_S;
  cr_assert_eq(throttle_make_up(&throttle, 1, 1000, NS_PER_S), 0);
  cr_assert_eq(total_of(1, 0, PERIOD_NS), 1);
  cr_assert_float_eq(total_of(50, 1, PERIOD_NS), 1050, 12);
  cr_assert_eq(throttle_make_up(&throttle, 1, 1000, 10 * NS_PER_S), 1000);
}

Test(throttle, a_loss_at_a_short_period_is_measured_in_the_captures_samples) {
  total_of(64, 0, PERIOD_NS / 8);
  total_of(1, 0, PERIOD_NS);
  cr_assert_float_eq((double)throttle_make_up(&throttle, 0, 8000, NS_PER_S), 1000, 2);
  cr_assert_eq(throttle_make_up(&throttle, 0, 80, NS_PER_S), 0);
  cr_assert_float_eq(total_of(80, 0, PERIOD_NS / 8), 20, 6);
}
