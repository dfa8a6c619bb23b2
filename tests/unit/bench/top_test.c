#include "top/table.h"

#include "base/clock.h"
#include "formats/input.h"
#include <criterion/criterion.h>

static struct window window = {.length = 2};
static struct view view;
static struct buffer out;

static void tear_down(void) {
  window_free(&window);
  view_free(&view);
  buffer_free(&out);
}

TestSuite(top, .fini = tear_down);

static void add_second(const char *folded, uint64_t lost) {
  AUTO_BUFFER struct buffer text = {0};
  buffer_append_text(&text, folded);
  AUTO_PROFILE struct profile *profile = NULL;
  struct error error;
  cr_assert_eq(profile_parse(&text, NULL, &profile, &error), 0, "%s", error.message);
  cr_assert_eq(window_add(&window, profile, NS_PER_S, lost), 0);
  cr_assert_eq(view_take(&view, &window), 0);
}

Test(top, the_window_sums_its_slices_and_forgets_the_oldest) {
  add_second("app;main;old 1000\n", 5);
  add_second("app;main;parse 20\napp;main;parse;parse;read 10\n", 0);
  add_second("app;main;parse 40\napp;main;write 30\n", 2);
  view_sort(&view, BY_SELF);
  table_write(&(struct table_layout){.row_count = 9, .columns = 80}, &view, 7, &out);
  cr_expect_str_eq(buffer_text(&out),
                   "100 samples in the last 2.0 s, 50 a second, 2 lost (7 in all)\n"
                   "  Self   Total  Function  Module\n"
                   " 60.0%   70.0%  parse\n"
                   " 30.0%   30.0%  write\n"
                   " 10.0%   10.0%  read\n"
                   "  0.0%  100.0%  main\n");
  view_sort(&view, BY_TOTAL);
  cr_expect_str_eq(view.rows[0].name, "main");
  cr_expect_str_eq(view.rows[1].name, "parse");
}

Test(top, lines_are_cut_between_characters) {
  table_write_line(&(struct table_layout){.columns = 6}, "", "ééééééé", &out);
  table_write_line(&(struct table_layout){.columns = 6}, "", "éééééé", &out);
  table_write_line(&(struct table_layout){.columns = 1}, "", "éé", &out);
  cr_expect_str_eq(buffer_text(&out), "ééé...\néééééé\né\n");
}
