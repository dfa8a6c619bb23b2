#include "example.h"
#include "formats/folded.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

static uint32_t call(struct profile *profile, uint32_t caller, const char *prefix,
                     unsigned number) {
  char name[32];
  snprintf(name, sizeof name, number ? "%s%u" : "%s", prefix, number);
  return profile_add_stack(profile, caller, profile_add_marker(profile, name));
}

// One stack with 1,000 samples, and 1,000 with one each, of so many threads.
static struct profile *long_tail(unsigned threads) {
  struct profile *profile = profile_new();
  uint32_t root = call(profile, PROFILE_NONE, "main", 0);
  for (unsigned i = 1; i <= 1001; i++) {
    uint32_t thread = profile_add_thread(profile, &(struct profile_thread){"app", 1, i % threads});
    uint32_t stack = call(profile, call(profile, root, "outer", i), "inner", i);
    profile_add_sample(profile,
                       &(struct profile_sample){thread, call(profile, stack, "leaf", i % 2),
                                                .count = i == 1001 ? 1000 : 1});
  }
  return profile;
}

static uint64_t sum_of_rows(const struct profile *profile) {
  uint64_t sum = 0;
  for (uint32_t i = 0; i < profile_sizes(profile).samples; i++)
    sum += profile_sample(profile, i)->count;
  return sum;
}

Test(fold, the_heaviest_stack_stays_whole_and_others_keep_their_ends) {
  AUTO_PROFILE struct profile *profile = long_tail(1);
  while (profile_sizes(profile).stacks > 100)
    profile_fold(profile);
  AUTO_BUFFER struct buffer out = example_write(folded_write, profile, NULL);
  cr_expect(strstr(buffer_text(&out), "app;main;outer1001;inner1001;leaf1 1000\n"));
  cr_expect(strstr(buffer_text(&out), "app;main;[rare stacks];leaf1 4"), "%s", buffer_text(&out));
  cr_expect_eq(sum_of_rows(profile), 2000);
}

Test(fold, it_always_shrinks_and_never_loses_a_sample) {
  AUTO_PROFILE struct profile *profile = long_tail(700);
  for (int round = 0; round < 12; round++) {
    struct profile_sizes before = profile_sizes(profile);
    profile_fold(profile);
    struct profile_sizes after = profile_sizes(profile);
    cr_assert_leq(MAX(after.stacks, after.samples),
                  MAX(MAX(before.stacks, before.samples) / 2, 1U));
    cr_assert_eq(sum_of_rows(profile), 2000);
  }
  example_expect_folded(profile, "[rare threads];[rare stacks] 2000\n");
}

Test(fold, times_grow_coarser_before_any_stack_is_touched) {
  AUTO_PROFILE struct profile *profile = profile_new();
  profile_keep_times(profile, PROFILE_TIMES_EXACT);
  struct profile_sample sample = {profile_add_thread(profile, &(struct profile_thread){"app"}),
                                  call(profile, PROFILE_NONE, "main", 0), .count = 1};
  for (uint64_t i = 0; i < 10000; i++)
    profile_add_timed(profile, (struct timed_sample){sample, i * 1000000});
  cr_assert_eq(profile_sizes(profile).samples, 10000);
  profile_fold(profile);
  cr_expect_leq(profile_sizes(profile).samples, 5000);
  cr_expect_geq(profile_sizes(profile).samples, 1000);
  example_expect_folded(profile, "app;main 10000\n");
}

static int write_small(const struct profile *profile, const struct profile *old, struct buffer *out,
                       struct error *error) {
  return folded_write(profile, old, out, error) ?: out->size > 2000 ? -EFBIG : 0;
}

Test(fold, an_output_that_is_too_large_is_folded_until_it_fits) {
  AUTO_PROFILE struct profile *profile = long_tail(1);
  AUTO_BUFFER struct buffer out = {0};
  cr_assert_eq(profile_encode(profile, NULL, write_small, &out, &(struct error){0}), 0);
  AUTO_PROFILE struct profile *read = example_parse(buffer_text(&out));
  cr_expect(strstr(buffer_text(&out), "inner1001;leaf1 1000\n"));
  cr_expect_eq(profile_total(read), 2000);
}

Test(times, a_span_is_spread_over_its_slots_and_cut_by_a_window) {
  struct timed_sample span = {
      {.stack = PROFILE_NONE, .count = 25, .time_ns = 250000000}, 80000000, true};
  CLEANUP(sample_table_clear) struct sample_table table = {0};
  sample_table_keep_times(&table, PROFILE_TIMES_COARSE);
  cr_assert_eq(sample_table_add_timed(&table, &span), 0);
  const uint64_t counts[] = {2, 10, 10, 3};
  cr_assert_eq(table.row_count, ARRAY_SIZE(counts));
  for (uint32_t i = 0; i < ARRAY_SIZE(counts); i++)
    cr_expect(table.rows[i].slot == i && table.rows[i].count == counts[i]);
  cr_assert(timed_sample_clip(&span, 95000000, 200000000));
  cr_expect(span.at_ns == 100000000 && span.sample.count == 10 && span.sample.time_ns == 100000000);
  cr_expect_not(timed_sample_clip(&span, 200000000, UINT64_MAX));
}

Test(times, counts_follow_the_time_that_they_stand_for) {
  CLEANUP(sample_table_clear) struct sample_table table = {0};
  sample_table_add(&table, &(struct profile_sample){0, .count = 50, .time_ns = 900});
  sample_table_add(&table, &(struct profile_sample){1, .count = 50, .time_ns = 100});
  sample_table_weigh_by_time(&table);
  cr_expect(table.rows[0].count == 90 && table.rows[1].count == 10);
}
