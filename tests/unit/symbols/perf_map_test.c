#include "base/buffer.h"
#include "base/hash.h"
#include "symbols/perf_map.h"
#include <criterion/criterion.h>
#include <stdio.h>

static struct perf_map *map;

static void create_map(void) {
  map = perf_map_new();
}

static void free_map(void) {
  perf_map_free(map);
}

TestSuite(perf_map, .init = create_map, .fini = free_map);

static void feed(const char *text) {
  if (perf_map_feed(map, text, strlen(text)) != 0)
    cr_assert_fail("refused %s", text);
}

static void expect_entry(uint64_t address, const char *wanted) {
  const char *name = perf_map_lookup(map, address);
  if (strcmp(name ? name : "(none)", wanted) != 0)
    cr_assert_fail("%#zx is %s, not %s", (size_t)address, name, wanted);
}

Test(perf_map, reads_untidy_files_cut_anywhere) {
  const char *text = "\xef\xbb\xbf"
                     "100 10 first\r\n"
                     "  0x200\t0X1A   LazyCompile:*two words a.js:1  \r\n"
                     "\nnot an entry\n300 10\n400 zz bad size\n-1 2 negative\n500 0 empty\n"
                     "ffffffffffffffff 2 wraps\n10000000000000100 10 too wide\n600 10glued\n"
                     "FFFFFFFFFFFFFFF0 10 top\n";
  for (; *text; text++)
    feed((char[]){*text, 0});
  expect_entry(0x100, "first");
  expect_entry(0x110, "(none)");
  expect_entry(0x219, "LazyCompile:*two words a.js:1");
  expect_entry(UINT64_MAX, "top");
  expect_entry(0, "(none)");
  for (uint64_t address = 0x300; address <= 0x600; address += 0x100)
    expect_entry(address, "(none)");
}

Test(perf_map, uses_an_unfinished_line_and_lets_it_grow) {
  feed("100 20 old\n100 10 ne");
  expect_entry(0x100, "ne");
  expect_entry(0x110, "old");
  feed("w\n");
  expect_entry(0x100, "new");
}

Test(perf_map, newest_entry_wins_every_overlap) {
  char line[64], owners[1100][8] = {0};
  for (unsigned i = 0; i < 400; i++) {
    uint64_t random = hash_u64(i);
    unsigned start = (unsigned)(random % 1000), size = 1 + (unsigned)(random >> 32) % 60;
    snprintf(line, sizeof line, "%x %x f%u\n", start, size, i);
    feed(line);
    for (unsigned address = start; address < start + size; address++)
      snprintf(owners[address], sizeof owners[address], "f%u", i);
    for (unsigned address = 0; address < ARRAY_SIZE(owners); address++)
      expect_entry(address, owners[address][0] ? owners[address] : "(none)");
  }
}

Test(perf_map, names_an_address_as_the_map_then_did) {
  const char *text = "100 10 first\n108 2000 second\n100 10 third\n";
  for (int times = 0; times < 2; times++) {
    perf_map_rewind(map);
    feed(text);
    cr_expect_str_eq(perf_map_lookup_at(map, 0x108, 0), "first");
    cr_expect_str_eq(perf_map_lookup_at(map, 0x108, 13), "first");
    cr_expect_str_eq(perf_map_lookup_at(map, 0x108, 29), "second");
    cr_expect_str_eq(perf_map_lookup_at(map, 0x100, 29), "first");
    cr_expect_str_eq(perf_map_lookup_at(map, 0x108, strlen(text)), "third");
    cr_expect_str_eq(perf_map_lookup_at(map, 0x2000, 13), "second");
  }
}

Test(perf_map, holds_many_entries_with_lookups_between) {
  char line[64];
  for (unsigned i = 300000; i > 0; i--) {
    snprintf(line, sizeof line, "%x 18 f%u\n", i * 16, i);
    feed(line);
    snprintf(line, sizeof line, "f%u", i);
    expect_entry(i * 16 + 20, line);
  }
  feed("0 ffffffff all\n");
  expect_entry(160000, "all");
}

Test(perf_map, cuts_a_long_name_and_goes_on) {
  feed("100 10 ");
  for (int i = 0; i < 1000; i++)
    feed("0123456789");
  feed("\n200 10 next\n");
  cr_expect_eq(strlen(perf_map_lookup(map, 0x100)), LIMIT_PERF_MAP_LINE_BYTES - strlen("100 10 "));
  expect_entry(0x200, "next");
}
