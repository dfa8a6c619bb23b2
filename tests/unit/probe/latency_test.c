#include "backends/probe/governor.h"
#include "base/clock.h"
#include "latency/pattern.h"
#include "latency/timings.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <pb_encode.h>

struct run {
  uint64_t ms, late_ms, age_ms, duration_ms;
  uint32_t slowdown_ppm;
};

// What probes take from a target that runs for `ms`, if they take all the time while they are in,
// and stay in for `late_ms` after they should have gone.
static uint64_t taken_ms(struct run run) {
  struct probe_governor governor;
  probe_governor_init(&governor, run.slowdown_ppm);
  probe_governor_advance(&governor, run.age_ms * NS_PER_MS, run.duration_ms * NS_PER_MS);
  uint64_t sum_ms = 0, out_ms = UINT64_MAX;
  for (uint64_t now_ms = 1; now_ms <= run.ms; now_ms++) {
    bool is_in = now_ms <= out_ms;
    sum_ms += is_in;
    probe_governor_charge(&governor, is_in ? NS_PER_MS : 0, NS_PER_MS);
    if (out_ms == UINT64_MAX &&
        probe_governor_choose(&governor, &(uint64_t){sum_ms * NS_PER_MS}, 1)) {
      out_ms = now_ms + run.late_ms;
    } else if (!is_in && probe_governor_may_resume(&governor)) {
      probe_governor_resume(&governor);
      out_ms = UINT64_MAX;
    }
  }
  return sum_ms;
}

Test(governor, a_slow_detach_is_paid_back) {
  for (uint64_t late_ms = 0; late_ms <= 400; late_ms += 50) {
    uint64_t ms = taken_ms((struct run){60000, late_ms});
    cr_expect(ms > 60000 * 2 / 100 && ms < 60000 * 4 / 100);
  }
  cr_expect_lt(taken_ms((struct run){60000, 50, .slowdown_ppm = 10000}), 600);
  cr_expect_eq(taken_ms((struct run){60000, .slowdown_ppm = PROBE_NO_LIMIT_PPM}), 60000);
}

Test(governor, a_command_that_exits_at_any_time_has_lost_its_share_or_the_floor) {
  for (uint64_t ms = 10; ms <= 3000; ms += 10) {
    uint64_t taken = taken_ms((struct run){ms, .duration_ms = 60000});
    cr_expect(taken >= LIMIT_PROBE_FLOOR_MS && taken <= MAX(ms / 25, LIMIT_PROBE_FLOOR_MS + 1));
  }
  cr_expect_lt(taken_ms((struct run){2000, .slowdown_ppm = 10000}), 20);
}

Test(governor, a_process_that_has_run_gets_an_advance_that_fits_its_life_and_the_capture) {
  cr_expect_geq(taken_ms((struct run){100, .age_ms = 60000}), 30);
  for (uint64_t ms = 200; ms <= 3000; ms += 200) {
    cr_expect_lt(taken_ms((struct run){ms, .age_ms = 60000, .duration_ms = ms}), ms / 20);
    cr_expect_lt(taken_ms((struct run){100, .age_ms = ms}), (ms + 100) / 20);
  }
}

Test(governor, only_the_dearest_groups_are_taken_out) {
  const uint64_t recent_ns[] = {NS_PER_MS, 500 * NS_PER_MS, 15 * NS_PER_MS, 20 * NS_PER_MS};
  struct probe_governor governor;
  probe_governor_init(&governor, 0);
  cr_expect_eq(probe_governor_choose(&governor, recent_ns, 4), 0);
  probe_governor_charge(&governor, 100 * NS_PER_MS, 1);
  cr_expect_eq(probe_governor_choose(&governor, recent_ns, 4), 1 << 1 | 1 << 2 | 1 << 3);
  probe_governor_charge(&governor, 0, NS_PER_S);
  cr_expect_eq(probe_governor_choose(&governor, recent_ns, 4), 1 << 1 | 1 << 3);
}

Test(timings, a_percentile_is_within_a_64th_of_any_time) {
  uint64_t buckets[LATENCY_BUCKETS] = {0};
  for (uint64_t ns = 0; ns < 4000 * NS_PER_S; ns += 1 + ns / 97) {
    uint64_t bucket = latency_bucket(ns);
    cr_assert(latency_bucket_start(bucket) <= ns && ns < latency_bucket_start(bucket + 1));
    buckets[bucket] = 2;
    uint64_t found_ns = timing_percentile_ns(
        &(struct timing){.calls = 2, .max_ns = UINT64_MAX, .buckets = buckets}, 500);
    cr_assert_leq(MAX(found_ns, ns) - MIN(found_ns, ns), ns / 64);
    buckets[bucket] = 0;
  }
  cr_expect_eq(latency_bucket(UINT64_MAX), LATENCY_BUCKETS - 1);
}

static int counts_read(const sonde_LatencyCounts *counts) {
  static struct timings timings;
  uint8_t bytes[256];
  pb_ostream_t out = pb_ostream_from_buffer(bytes, sizeof bytes);
  cr_assert(pb_encode(&out, sonde_LatencyCounts_fields, counts));
  cr_assert_eq(timings_number(&timings, "only", 1), 0);
  return timings_read_record(&timings, sonde_LatencyRecord_LATENCY_RECORD_COUNTS,
                             cursor_make(bytes, out.bytes_written));
}

Test(timings, counts_out_of_range_are_refused) {
  cr_expect_eq(counts_read(&(sonde_LatencyCounts){.buckets_count = 1, .counts_count = 1}), 0);
  cr_expect_eq(counts_read(&(sonde_LatencyCounts){.number = 1}), -EPROTO);
  cr_expect_eq(counts_read(&(sonde_LatencyCounts){.buckets_count = 1}), -EPROTO);
  cr_expect_eq(counts_read(&(sonde_LatencyCounts){.buckets_count = 1, {LATENCY_BUCKETS}, 1}),
               -EPROTO);
}

Test(pattern, names_match_as_they_are_shown) {
  static const struct {
    const char *text, *symbol;
    bool matches;
  } cases[] = {
      {"parse", "parse.constprop.0", true},
      {"parse", "parse_all", false},
      {"read", "read@@GLIBC_2.2.5", true},
      {"shop::Cart::price", "_ZNK4shop4Cart5priceEi", true},
      {"_ZNK4shop4Cart5priceEi", "_ZNK4shop4Cart5priceEi", true},
      {"shop::Cart::price(char const*) const", "_ZNK4shop4Cart5priceEPKc", true},
      {"shop::Cart::price(char const*) const", "_ZNK4shop4Cart5priceEi", false},
      {"shop::Cart::operator*", "_ZNK4shop4CartmlEi", true},
      {"shop::Cart::operator*", "_ZNK4shop4CartplEi", false},
      {"shop::Cart::operator[]", "_ZNK4shop4CartixEi", true},
      {"std::*", "_ZSt9terminatev", true},
      {"shop::Cart::price", "_ZN4shop4Cart5price17h0123456789abcdefE", true},
      {"main.(*Cart).Price", "main.(*Cart).Price", true},
      {"main.(*Cart).*", "main.(*BigCart).Price", false},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    CLEANUP(pattern_free) struct pattern pattern;
    AUTO_BUFFER struct buffer name = {0};
    cr_assert_eq(pattern_init(&pattern, cases[i].text, false), 0);
    cr_expect_eq(pattern_matches(&pattern, cases[i].symbol, 0, &name), cases[i].matches,
                 "%s and %s", cases[i].text, cases[i].symbol);
  }
}
