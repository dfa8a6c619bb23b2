#include "example.h"
#include <criterion/criterion.h>
#include <string.h>

static const char *stored_name(struct profile *profile, const char *name) {
  uint32_t index = profile_add_function(profile, &(struct profile_function){.name = name});
  return profile_function(profile, index)->name;
}

Test(profile, equal_rows_share_an_index_and_samples_add_up) {
  AUTO_PROFILE struct profile *profile = example_profile();
  struct profile_sizes before = profile_sizes(profile);
  cr_expect_eq(profile_add_thread(profile, &(struct profile_thread){"app", 7, 8}), 1);
  cr_expect_eq(profile_add_mapping(profile, profile_mapping(profile, 2)), 2);
  struct profile_sample again = *profile_sample(profile, 0);
  profile_add_sample(profile, &again);
  cr_expect_eq(profile_sizes(profile).samples, before.samples);
  cr_expect_eq(profile_sample(profile, 0)->events, 8);
  cr_expect_eq(profile_total(profile), 18);
  again.state = "sleeping";
  profile_add_sample(profile, &again);
  cr_expect_eq(profile_sizes(profile).samples, before.samples + 1);
}

Test(profile, text_becomes_printable) {
  AUTO_PROFILE struct profile *profile = profile_new();
  cr_expect_str_eq(stored_name(profile, "a\n\033[2J\xff é"), "a??[2J? é");
}

Test(profile, an_overlong_name_is_cut_between_characters) {
  AUTO_PROFILE struct profile *profile = profile_new();
  AUTO_BUFFER struct buffer name = {0};
  buffer_append_byte(&name, 'x');
  while (name.size <= LIMIT_PROFILE_TEXT_BYTES)
    buffer_append_text(&name, "é");
  const char *stored = stored_name(profile, buffer_text(&name));
  cr_assert_leq(strlen(stored), LIMIT_PROFILE_TEXT_BYTES);
  cr_expect_str_eq(stored + strlen(stored) - strlen("é..."), "é...");
}
