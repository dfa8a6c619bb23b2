#include "example.h"
#include "formats/folded.h"
#include "formats/listing.h"
#include "formats/page.h"
#include "formats/pprof.h"
#include "formats/svg.h"
#include <criterion/criterion.h>
#include <string.h>

static void expect_refolded(const char *input, const char *expected) {
  AUTO_PROFILE struct profile *profile = example_parse(input);
  example_expect_folded(profile, expected);
}

Test(folded, spells_threads_inlining_kernel_frames_and_states) {
  AUTO_PROFILE struct profile *profile = example_profile();
  example_expect_folded(profile, example_folded);
  expect_refolded(example_folded, example_folded);
}

Test(folded, lines_are_in_byte_order) {
  expect_refolded("t;a;z 1\nt;a 5\nt;a::b 1\nt;a (x) 1\nt;a b 1\nt;aé 1\nt;a_[k] 1\nt 2\n",
                  "t 2\nt;a (x) 1\nt;a 5\nt;a b 1\nt;a::b 1\nt;a;z 1\nt;a_[k] 1\nt;aé 1\n");
}

Test(folded, names_that_are_spelled_alike_merge) {
  AUTO_PROFILE struct profile *profile = profile_new();
  const char *comms[] = {"a;b", "a:b"};
  for (size_t i = 0; i < ARRAY_SIZE(comms); i++) {
    uint32_t thread = profile_add_thread(profile, &(struct profile_thread){.comm = comms[i]});
    profile_add_sample(profile, &(struct profile_sample){thread, PROFILE_NONE, .count = 2});
  }
  example_expect_folded(profile, "a:b 4\n");
}

Test(folded, files_as_people_save_them_read_like_clean_ones) {
  const char *variants[] = {
      "\xef\xbb\xbft;f(int, long) 3\r\nt;g 4\r\n",
      "\n\n  t ; f(int, long)   3  \n \t\nt;g\t4",
      "t;g 1\rt;f(int, long) 3\rt;g 3\r",
      "# taken in 2024\nt;;f(int, long); 3.0\nt;g 4\nt;never 0\n",
  };
  for (size_t i = 0; i < ARRAY_SIZE(variants); i++)
    expect_refolded(variants[i], "t;f(int, long) 3\nt;g 4\n");
}

Test(folded, a_thread_may_start_with_a_hash) {
  expect_refolded("#1;f 2\n", "#1;f 2\n");
}

Test(folded, errors_name_the_line_and_the_cause) {
  const char *cases[][2] = {
      {"t;f 1\r\n\r\nt;g\r\n", "line 3: expected"},
      {"t;f(int, long)\n", "line 1: expected"},
      {"t;f 1\nt;g -4\n", "line 2: the count \"-4\""},
      {"t;f 1,234\n", "the count \"1,234\""},
      {"t;g 5\nt;f 1.000\n", "line 2: the point in its count"},
      {"t;f 99999999999999999999\n", "too large"},
      {"t;f 9223372036854775807\nt;g 1\n", "line 2: the counts add up"},
      {"t;f 1 2\nt;g 3 0\n", "comparison"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
    example_expect_refusal(cases[i][0], strlen(cases[i][0]), cases[i][1]);
}

Test(folded, a_comparison_has_the_old_count_then_the_new) {
  AUTO_PROFILE struct profile *old = example_parse("t;both 1\nt;gone 2\n");
  AUTO_PROFILE struct profile *profile = example_parse("t;both 3\nt;new 4\n");
  AUTO_BUFFER struct buffer out = example_write(folded_write, profile, old);
  cr_expect_str_eq(buffer_text(&out), "t;both 1 3\nt;gone 2 0\nt;new 0 4\n");
}

static int write_table(const struct profile *profile, const struct profile *old, struct buffer *out,
                       struct error *error) {
  return listing_write(profile, old, &(struct listing_options){.rows = 1}, out, error);
}

Test(folded, every_writer_takes_a_stack_too_deep_for_recursion) {
  AUTO_BUFFER struct buffer text = {0};
  buffer_append_text(&text, "t");
  for (int i = 0; i < 200000; i++)
    buffer_append_text(&text, ";f");
  buffer_append_text(&text, ";innermost 1\n");
  AUTO_PROFILE struct profile *profile = example_parse(buffer_text(&text));
  example_expect_folded(profile, buffer_text(&text));
  profile_writer *writers[] = {page_write, svg_write, write_table};
  for (size_t i = 0; i < ARRAY_SIZE(writers); i++) {
    AUTO_BUFFER struct buffer out = example_write(writers[i], profile, NULL);
    cr_expect(strstr(buffer_text(&out), "innermost"));
  }
}
