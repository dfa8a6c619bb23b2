#include "example.h"
#include "formats/folded.h"
#include "formats/listing.h"
#include "formats/output.h"
#include "formats/page.h"
#include "formats/page_slots.h"
#include "formats/pprof.h"
#include "formats/svg.h"
#include <criterion/criterion.h>
#include <string.h>

// The example with each of its rows added again in three later slots, or in slot 0.
static struct profile *repeated_example(uint64_t slot_ns) {
  AUTO_PROFILE struct profile *once = example_profile();
  struct profile *profile = example_profile();
  struct profile_info info = *profile_info(profile);
  info.slot_ns = slot_ns;
  profile_set_info(profile, &info);
  uint32_t rows = profile_sizes(profile).samples;
  for (uint32_t i = 0; i < 3 * rows; i++) {
    struct profile_sample sample = *profile_sample(once, i % rows);
    sample.slot = slot_ns ? 19 - i : 0;
    sample.count += i % 2;
    sample.time_ns += i;
    profile_add_sample(profile, &sample);
  }
  return profile;
}

static int write_listing(const struct profile *profile, const struct profile *old,
                         struct buffer *out, struct error *error) {
  struct listing_options options = {.rows = 20, .has_heading = true};
  return listing_write(profile, old, &options, out, error);
}

static void expect_same_bytes(struct buffer left, struct buffer right) {
  cr_expect(left.size == right.size && memcmp(left.data, right.data, left.size) == 0);
  buffer_free(&left);
  buffer_free(&right);
}

Test(timeline, formats_without_times_add_the_slots_up) {
  AUTO_PROFILE struct profile *timed = repeated_example(100000), *plain = repeated_example(0);
  AUTO_PROFILE struct profile *other = example_profile();
  cr_assert_eq(profile_sizes(timed).samples, 4 * profile_sizes(plain).samples);
  profile_writer *writers[] = {folded_write, pprof_write, svg_write, write_listing};
  for (size_t i = 0; i < ARRAY_SIZE(writers); i++) {
    profile_writer *write = writers[i];
    expect_same_bytes(example_write(write, timed, NULL), example_write(write, plain, NULL));
    expect_same_bytes(example_write(write, timed, other), example_write(write, plain, other));
    expect_same_bytes(example_write(write, other, timed), example_write(write, other, plain));
  }
}

Test(timeline, only_a_page_has_times) {
  struct error error;
  cr_expect(profile_format_times(profile_format_for("a.html", &error)));
  const char *others[] = {"a.svg", "a.folded", "a.pb.gz", "-"};
  for (size_t i = 0; i < ARRAY_SIZE(others); i++)
    cr_expect_not(profile_format_times(profile_format_for(others[i], &error)));
}

Test(timeline, a_comparison_page_has_no_times) {
  AUTO_PROFILE struct profile *timed = repeated_example(100000), *plain = repeated_example(0);
  expect_same_bytes(example_write(page_write, timed, timed),
                    example_write(page_write, plain, plain));
}

static struct profile *through_a_page(const struct profile *profile) {
  AUTO_BUFFER struct buffer page = example_write(page_write, profile, NULL);
  return example_parse(buffer_text(&page));
}

static struct profile_sample row_in_slot(const struct profile *profile,
                                         const struct profile_sample *like, uint32_t slot) {
  for (uint32_t i = 0; i < profile_sizes(profile).samples; i++) {
    const struct profile_sample *row = profile_sample(profile, i);
    if (row->thread == like->thread && row->stack == like->stack && row->slot == slot &&
        strcmp(row->state, like->state) == 0)
      return *row;
  }
  return (struct profile_sample){0};
}

Test(timeline, a_page_keeps_every_value_of_every_slot) {
  AUTO_PROFILE struct profile *profile = repeated_example(100000);
  const struct profile_sample odd[] = {
      {.count = 0, .time_ns = 9, .slot = 3},
      {.count = 1, .time_ns = UINT64_MAX / 2, .events = UINT64_MAX / 4, .slot = 700},
      {.count = 3, .time_ns = 10, .slot = 701},
      {.count = 1, .time_ns = 3, .slot = 702},
      {.count = 2, .events = 5, .slot = LIMIT_PAGE_SLOTS - 1},
  };
  for (size_t i = 0; i < ARRAY_SIZE(odd); i++)
    profile_add_sample(profile, &odd[i]);
  AUTO_PROFILE struct profile *copy = through_a_page(profile);
  cr_expect_eq(profile_info(copy)->slot_ns, 100000);
  cr_assert_eq(profile_sizes(copy).samples, profile_sizes(profile).samples);
  for (uint32_t i = 0; i < profile_sizes(profile).samples; i++) {
    const struct profile_sample *row = profile_sample(profile, i);
    struct profile_sample found = row_in_slot(copy, row, row->slot);
    cr_expect(found.count == row->count && found.time_ns == row->time_ns &&
                  found.events == row->events,
              "row %u", i);
  }
  expect_same_bytes(example_write(page_write, profile, NULL),
                    example_write(page_write, copy, NULL));
}

// One stackless thread, with a sample of 10 ms in each of the first slots of 100 ms.
static struct profile *steady_profile(uint32_t slots, uint64_t duration_ns) {
  struct profile *profile = profile_new();
  profile_set_info(profile,
                   &(struct profile_info){.slot_ns = 100000000, .duration_ns = duration_ns});
  struct profile_sample sample = {profile_add_thread(profile, &(struct profile_thread){"t"}),
                                  PROFILE_NONE, .count = 1, .time_ns = 10000000};
  for (; sample.slot < slots; sample.slot++)
    profile_add_sample(profile, &sample);
  return profile;
}

Test(timeline, too_many_slots_are_merged_by_a_round_factor) {
  const struct {
    uint64_t used, spanned, factor;
  } cases[] = {
      {LIMIT_PAGE_SLOTS, LIMIT_PAGE_SLOTS, 1},
      {LIMIT_PAGE_SLOTS + 1, 0, 2},
      {20ULL * LIMIT_PAGE_SLOTS + 3, 0, 50},
      {7, 2ULL * LIMIT_PAGE_SLOTS + 1, 5},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    uint64_t used = cases[i].used, factor = cases[i].factor;
    AUTO_PROFILE struct profile *profile =
        steady_profile((uint32_t)used, cases[i].spanned * 100000000);
    AUTO_PROFILE struct profile *copy = through_a_page(profile);
    cr_expect_eq(profile_info(copy)->slot_ns, factor * 100000000, "case %zu", i);
    cr_assert_eq(profile_sizes(copy).samples, (used + factor - 1) / factor, "case %zu", i);
    for (uint32_t slot = 0; slot < profile_sizes(copy).samples; slot++) {
      const struct profile_sample *row = profile_sample(copy, slot);
      cr_assert_eq(row->slot, slot);
      cr_assert_eq(row->count, MIN(factor, used - slot * factor));
      cr_assert_eq(row->time_ns, row->count * 10000000);
    }
  }
}

Test(timeline, a_sum_that_stopped_at_the_maximum_still_reads_back) {
  AUTO_PROFILE struct profile *profile = steady_profile(3, 0);
  for (uint32_t slot = 0; slot < 2; slot++)
    profile_add_sample(profile, &(struct profile_sample){
                                    .stack = PROFILE_NONE, .time_ns = UINT64_MAX, .slot = slot});
  AUTO_PROFILE struct profile *copy = through_a_page(profile);
  cr_expect_eq(profile_total(copy), 3);
  cr_expect_eq(profile_sample(copy, 0)->time_ns, UINT64_MAX);
}

Test(timeline, a_steady_row_takes_a_byte_a_slot) {
  AUTO_PROFILE struct profile *brief = steady_profile(10, 0), *longer = steady_profile(1010, 0);
  AUTO_BUFFER struct buffer small = example_write(page_write, brief, NULL);
  AUTO_BUFFER struct buffer large = example_write(page_write, longer, NULL);
  cr_expect_lt(large.size - small.size, 1010);
}

// One row of 6 samples, 60 ns and no events.
static const char *page_with(struct buffer *page, const char *timeline) {
  buffer_clear(page);
  buffer_printf(
      page,
      "<html><script id=\"sonde-data\">{\"version\":1,\"profile\":{\"title\":\"\",\"quality\":\"\","
      "\"time_name\":\"cpu\",\"event_name\":\"\",\"count_name\":\"\",\"count_unit\":\"\","
      "\"period_ns\":10,\"start_unix_ns\":0,\"duration_ns\":0,\"mappings\":[],\"functions\":[],"
      "\"locations\":[],\"lines\":[],\"stacks\":[],\"threads\":[\"c\",1,1],"
      "\"samples\":[0,-1,\"\",6,60,0],%s}}</script>",
      timeline);
  return buffer_text(page);
}

// The example in docs/layouts.md. Every later release must read it.
Test(timeline, the_documented_encoding_reads) {
  AUTO_BUFFER struct buffer page = {0};
  AUTO_PROFILE struct profile *profile =
      example_parse(page_with(&page, "\"slot_ns\":5,\"slots\":\"CLCUAoB\""));
  const uint64_t expected[][3] = {{1, 2, 20}, {2, 1, 10}, {43, 3, 30}};
  cr_assert_eq(profile_sizes(profile).samples, ARRAY_SIZE(expected));
  for (uint32_t i = 0; i < ARRAY_SIZE(expected); i++) {
    const struct profile_sample *row = profile_sample(profile, i);
    cr_expect(row->slot == expected[i][0] && row->count == expected[i][1] &&
                  row->time_ns == expected[i][2],
              "cell %u", i);
  }
}

Test(timeline, damaged_slots_and_groups_are_refused) {
  const char *cases[][2] = {
      {"\"slot_ns\":-5", "\"slot_ns\""},
      {"\"slot_ns\":5", "\"slots\""},
      {"\"slot_ns\":5,\"slots\":\"CLCUAo\"", "\"slots\""},          // cut short
      {"\"slot_ns\":5,\"slots\":\"AAA\"", "\"slots\""},             // more than its rows
      {"\"slot_ns\":5,\"slots\":\"A!\"", "\"slots\""},              // no digit
      {"\"slot_ns\":5,\"slots\":\"BBHA\"", "\"slots\""},            // 7 of the 6 samples
      {"\"slot_ns\":5,\"slots\":\"BC9BA\"", "\"slots\""},           // 61 of the 60 ns
      {"\"slot_ns\":5,\"slots\":\"BEBA\"", "\"slots\""},            // an event
      {"\"slot_ns\":5,\"slots\":\"AggggggE\"", "\"slots\""},        // slot 2^32
      {"\"slot_ns\":5,\"slots\":\"AggggggggggggQ\"", "\"slots\""},  // slot 2^64
      {"\"slot_ns\":5,\"slots\":\"////////////PAA\"", "\"slots\""}, // 2^64 cells
      {"\"thread_groups\":[]", "\"thread_groups\""},
      {"\"thread_groups\":[\"\",\"\",3]", "\"thread_groups\""},
      {"\"host\":1", "\"host\""},
  };
  AUTO_BUFFER struct buffer page = {0};
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    page_with(&page, cases[i][0]);
    example_expect_refusal(page.data, page.size, cases[i][1]);
  }
}
