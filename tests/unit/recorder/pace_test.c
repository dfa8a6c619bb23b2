#include "backends/sampler/pace.h"
#include "base/clock.h"
#include <criterion/criterion.h>

enum {
  PERIOD_NS = 100000
};

static struct pace pace;

static void begin(void) {
  struct event event = {.description = {.period_ns = PERIOD_NS, .weight_is_time = true},
                        .expected_hz = 10000};
  cr_assert_eq(pace_init(&pace, 1000, &event, 2, true), 0);
}

static void end(void) {
  pace_free(&pace);
}

TestSuite(pace, .init = begin, .fini = end);

Test(pace, threads_that_take_turns_keep_their_shares_and_their_sum) {
  pace.slowdown = 10;
  uint64_t totals[2] = {0};
  for (unsigned i = 0; i < 100000; i++)
    totals[i % 2] += pace_choose(&pace, 0, i, 0);
  cr_assert_float_eq((double)(totals[0] + totals[1]), 100000, 10);
  cr_assert_float_eq((double)totals[0], 50000, 2500);
}

Test(pace, each_sample_is_weighed_by_its_own_events_period) {
  pace.slowdown = 100;
  cr_assert_eq(pace_take_kernel_period(&pace, 1000), 64 * PERIOD_NS, "at most 8 ms");
  cr_assert_eq(pace_take_kernel_period(&pace, 2000), 0);
  pace.slowdown = 1;
  cr_assert_eq(pace_choose(&pace, 0, 999, 0), 1);
  cr_assert_eq(pace_choose(&pace, 0, 1001, 0), 64);
  cr_assert_eq(pace_choose(&pace, 0, 1001, PERIOD_NS), 1);
  cr_assert_eq(pace_choose(&pace, 0, 1001, 4 * PERIOD_NS), 4);
  cr_assert_eq(pace_take_kernel_period(&pace, 3000), PERIOD_NS);
}

Test(pace, only_samples_dropped_in_a_rest_are_made_up_for_and_on_their_own_cpu) {
  cr_assert_not(pace_make_up(&pace, 1, 1000, NS_PER_S));
  pace.rest_until_ns = NS_PER_S;
  cr_assert(pace_make_up(&pace, 1, 1000, NS_PER_S));
  cr_assert_eq(pace_choose(&pace, 0, 0, 0), 1);
  uint64_t total = 0;
  for (unsigned i = 0; i < 50; i++)
    total += pace_choose(&pace, 1, 0, 0);
  cr_assert_float_eq((double)total, 1050, 8);
  cr_assert_not(pace_make_up(&pace, 1, 1000, 10 * NS_PER_S));
}

static void run(struct pace *slow, unsigned samples, unsigned exits) {
  for (unsigned i = 0; i < samples; i++)
    pace_choose(slow, 0, UINT64_MAX, 0);
  slow->exits += exits;
}

Test(pace, the_period_is_short_only_while_exits_would_lose_much) {
  const uint64_t period_ns = NS_PER_S / 19;
  struct event event = {.description = {.period_ns = period_ns, .weight_is_time = true},
                        .expected_hz = 19};
  struct pace slow;
  cr_assert_eq(pace_init(&slow, 10000, &event, 1, true), 0);
  cr_assert(pace_allow_short_periods(&slow));
  run(&slow, 100, 10);
  cr_assert_eq(pace_take_kernel_period(&slow, 30 * NS_PER_S), 0, "few for so much time");
  run(&slow, 0, 10);
  cr_assert_eq(pace_take_kernel_period(&slow, 31 * NS_PER_S), period_ns / 64);
  uint64_t total = 0;
  for (unsigned i = 0; i < 6400; i++)
    total += pace_choose(&slow, 0, UINT64_MAX, i % 2 ? period_ns / 64 : 0);
  cr_assert_float_eq((double)total, 100, 1);
  cr_assert_eq(pace_take_kernel_period(&slow, 32 * NS_PER_S), period_ns, "busy again");
  run(&slow, 0, 1000);
  cr_assert_eq(pace_take_kernel_period(&slow, 60 * NS_PER_S), period_ns / 64);
  cr_assert_eq(pace_take_kernel_period(&slow, 90 * NS_PER_S), period_ns, "idle");
  pace_free(&slow);
}

Test(pace, events_too_many_to_retime_within_the_budget_keep_their_period) {
  pace_attached(&pace, 4000);
  pace.slowdown = 100;
  cr_assert_eq(pace_take_kernel_period(&pace, 1000), 0);
}
