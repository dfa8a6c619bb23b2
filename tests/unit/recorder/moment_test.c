#include "base/clock.h"
#include "recorder/moment.h"
#include <criterion/criterion.h>

// 2026-03-01 12:00:00 UTC
#define NOW_S INT64_C(1772366400)

Test(moment, each_form_is_read) {
  setenv("TZ", "EAST-2", 1);
  tzset();
  static const struct {
    const char *text;
    int64_t after_now_ms;
  } cases[] = {
      {" Now\r\n", 0},
      {"-10m", -600000},
      {"90 s ago", -90000},
      {"1772366400.25", 250},
      {"@1772366399", -1000},
      {"13:59", -60000},
      {"14:00:01", 1000 - 86400000},
      {"11:00Z", -3600000},
      {"2026-03-01", -14 * 3600000},
      {"2026-03-01 14:00:30", 30000},
      {"2026-03-01t12:00:00.5z", 500},
      {"2026-03-01 12:00 UTC", 0},
      {"2026-03-01T07:00:00-05:00", 0},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    uint64_t unix_ns;
    struct error error;
    cr_assert_eq(moment_parse(cases[i].text, NOW_S * NS_PER_S, &unix_ns, &error), 0, "%s",
                 error.message);
    cr_expect_eq((int64_t)(unix_ns / NS_PER_MS) - NOW_S * 1000, cases[i].after_now_ms, "%s",
                 cases[i].text);
  }
  cr_expect_str_eq(moment_format(NOW_S * NS_PER_S).text, "2026-03-01 14:00:00");
}

Test(moment, what_is_no_moment_is_refused) {
  static const char *const cases[] = {"",
                                      "5",
                                      "10m",
                                      "-1m ago",
                                      "25:00",
                                      "2026-02-30",
                                      "2026-03-01 noon",
                                      "12:00 CEST",
                                      "99999999999999999999"};
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    uint64_t unix_ns;
    struct error error;
    cr_expect_lt(moment_parse(cases[i], NOW_S * NS_PER_S, &unix_ns, &error), 0, "%s", cases[i]);
  }
}
