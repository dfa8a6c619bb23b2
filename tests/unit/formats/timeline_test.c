#include "example.h"
#include "formats/folded.h"
#include "formats/listing.h"
#include "formats/output.h"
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
  cr_expect(profile_format_has_times(profile_format_for("a.html", &error)));
  const char *others[] = {"a.svg", "a.folded", "a.pb.gz", "-"};
  for (size_t i = 0; i < ARRAY_SIZE(others); i++)
    cr_expect_not(profile_format_has_times(profile_format_for(others[i], &error)));
}
