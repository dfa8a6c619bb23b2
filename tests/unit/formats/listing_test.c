#include "example.h"
#include "formats/listing.h"
#include <criterion/criterion.h>

static void expect_table(const struct profile *profile, const struct profile *old, size_t rows,
                         const char *expected) {
  AUTO_BUFFER struct buffer out = {0};
  struct error error;
  cr_assert_eq(listing_write(profile, old, &(struct listing_options){.rows = rows}, &out, &error),
               0);
  const char *text = buffer_text(&out);
  cr_expect_str_eq(text, expected, "got:\n%s", text);
}

Test(listing, recursion_counts_once_and_threads_merge) {
  AUTO_PROFILE struct profile *profile = example_parse("a;main;f;g;f 6\nb;main;g 3\na;main 1\n");
  expect_table(profile, NULL, 9,
               "  Self   Total  Function\n"
               " 60.0%   60.0%  f\n"
               " 30.0%   90.0%  g\n"
               " 10.0%  100.0%  main\n");
}

Test(listing, waiting_belongs_to_the_function_that_waited) {
  AUTO_PROFILE struct profile *profile = example_profile();
  expect_table(profile, NULL, 2,
               "  Self   Total  Function    Module\n"
               " 46.7%   46.7%  inner<a;b>  app\n"
               " 33.3%   33.3%  sys_read    ext4\n");
}

Test(listing, a_comparison_ranks_real_changes_first) {
  AUTO_PROFILE struct profile *old =
      example_parse("a;main;same 5000\na;main;gone 40\na;main;f 100\n");
  AUTO_PROFILE struct profile *profile = example_parse("b;main;same 5050\nb;main;f 400\n");
  expect_table(profile, old, 3,
               "  Old self  New self    Change  Old total New total    Change   Function\n"
               "       100       400      +300        100       400      +300   f\n"
               "        40         0       -40         40         0       -40   gone\n"
               "         0         0         0      5,140     5,450      +310   main\n");
  expect_table(old, old, 9, "No function changed.\n");
}
