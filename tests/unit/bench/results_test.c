#include "bench/render.h"

#include "base/text.h"
#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

static const struct bench_measure cpu = {"cpu_ms", "CPU", BENCH_MILLISECONDS},
                                  calls = {"calls", "calls", BENCH_COUNT};

static struct bench_results results;
static struct bench_table *table;
static struct buffer out;

static void set_up(void) {
  table = bench_results_add(&results);
  table->suite = "suite";
  TEXT_COPY(table->title, "Title");
}

static void tear_down(void) {
  bench_results_free(&results);
  buffer_free(&out);
}

TestSuite(results, .init = set_up, .fini = tear_down);

Test(results, the_median_is_the_middle_or_the_mean_of_the_middle_two) {
  struct bench_summary odd = bench_summarize((double[]){9, 1, 2}, 3);
  cr_expect(odd.median == 2 && odd.lowest == 1 && odd.highest == 9);
  cr_expect_eq(bench_summarize((double[]){10, 1, 4, 2}, 4).median, 3);
  cr_expect_eq(bench_summarize((double[]){-5}, 1).median, -5);
}

Test(results, figures_have_three_digits_and_thousands_apart) {
  static const struct {
    double value;
    const char *text;
  } cases[] = {{0, "0"},         {7, "7"},          {0.04251, "0.043"},      {1.234, "1.23"},
               {9.999, "10.0"},  {99.99, "100"},    {-12.34, "-12.3"},       {-0.0001, "0.000"},
               {999.7, "1,000"}, {16700, "16,700"}, {1234567.8, "1,234,568"}};
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    struct bench_figure figure = bench_figure(cases[i].value);
    cr_expect_str_eq(figure.text, cases[i].text);
  }
}

Test(results, a_table_shows_medians_spread_gaps_and_each_note_once) {
  for (int round = 0; round < 3; round++) {
    bench_record(table, "first", &cpu, (double[]){14, 10, 11}[round]);
    bench_record(table, "first", &calls, NAN);
    bench_record(table, "second one", &calls, 1200);
    bench_note(table, "A note.");
  }
  bench_write_text_table(table, &out);
  cr_expect_str_eq(buffer_text(&out), "\nTitle\n"
                                      "                    CPU  calls\n"
                                      "                     ms\n"
                                      "  first       11.0 ±2.0      -\n"
                                      "  second one          -  1,200\n"
                                      "  - A note.\n");
  cr_expect_eq(table->cells[0].values[0], 14, "the rounds keep their order");
}

Test(results, the_median_decides_whether_a_target_is_met) {
  for (int round = 0; round < 3; round++) {
    bench_record_at_most(table, "good", &cpu, (double[]){5, 5, 50}[round], 5);
    bench_record_at_most(table, "bad", &cpu, (double[]){1, 6, 6}[round], 5);
  }
  bench_write_markdown(&results, &out);
  cr_expect(strstr(buffer_text(&out), "| good | CPU | 5.0 ±22.5 ms | 5 ms | met |\n"));
  cr_expect(strstr(buffer_text(&out), "| bad | CPU | 6.00 ±2.50 ms | 5 ms | MISSED |\n"));
}

Test(results, names_stay_text) {
  bench_record(table, "<b>|\033", &cpu, 1);
  bench_write_markdown(&results, &out);
  cr_expect(strstr(buffer_text(&out), "| \\<b>\\|? | 1 |"));
  buffer_clear(&out);
  bench_write_plot(&results, &out);
  cr_expect(strstr(buffer_text(&out), "&#60;b") && !strstr(buffer_text(&out), "<b>"));
}
