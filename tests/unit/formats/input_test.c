#include "example.h"
#include "formats/capture_file.h"
#include "formats/gzip.h"
#include "formats/input.h"
#include "formats/page.h"
#include "formats/pprof.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

#define EXPECT_REFUSAL(literal, cause) example_expect_refusal(literal, sizeof(literal) - 1, cause)

// The page holds every field of every table, so equal pages mean equal profiles.
static void expect_round_trip(const struct profile *profile, profile_writer *write) {
  AUTO_BUFFER struct buffer file = example_write(write, profile, NULL);
  AUTO_PROFILE struct profile *copy = NULL;
  struct error error = {0};
  cr_assert_eq(profile_parse(&file, NULL, &copy, &error), 0, "%s", error.message);
  AUTO_BUFFER struct buffer expected = example_write(page_write, profile, NULL);
  AUTO_BUFFER struct buffer actual = example_write(page_write, copy, NULL);
  cr_expect(strcmp(buffer_text(&actual), buffer_text(&expected)) == 0);
  if (!profile_total(profile))
    return;
  example_expect_folded(copy, example_folded);
  cr_expect_str_eq(profile_info(copy)->quality, "15 samples, 0 lost");
  cr_expect_eq(profile_info(copy)->start_unix_ns, 1700000000123456789);
  cr_expect_str_eq(profile_info(copy)->host, "db<1>");
  cr_expect_str_eq(profile_thread(copy, 2)->cgroup, "/a/<b>.service");
  cr_expect_str_eq(profile_thread(copy, 2)->container_id, "0f3c");
  cr_expect_str_eq(profile_thread(copy, 2)->unit, "<b>.service");
  cr_expect_str_eq(profile_thread(copy, 1)->unit, "");
  cr_expect_eq(profile_mapping(copy, 1)->limit, UINT64_MAX);
  cr_expect_eq(profile_mapping(copy, 2)->code, PROFILE_CODE_JIT);
}

Test(input, pprof_and_pages_lose_nothing) {
  AUTO_PROFILE struct profile *full = example_profile();
  AUTO_PROFILE struct profile *empty = profile_new();
  expect_round_trip(full, pprof_write);
  expect_round_trip(full, page_write);
  expect_round_trip(empty, pprof_write);
  expect_round_trip(empty, page_write);
  expect_round_trip(full, capture_file_write);
  expect_round_trip(empty, capture_file_write);
}

// What the first release wrote. Every later one must read it.
static const char version_1_page[] =
    "<!doctype html><script id=\"sonde-data\" type=\"application/json\">{\"version\":1,"
    "\"profile\":{\"title\":\"t\",\"quality\":\"q\",\"time_name\":\"cpu\",\"event_name\":\"\","
    "\"count_name\":\"samples\",\"count_unit\":\"count\",\"period_ns\":1,\"start_unix_ns\":2,"
    "\"duration_ns\":3,\"mappings\":[\"k\",\"\",0,9,0,1],"
    "\"functions\":[\"f\",\"\",\"\",\"g\",\"\",\"\"],\"locations\":[-1,4,1,0,5,2],"
    "\"lines\":[0,0,1,7,0,8],\"stacks\":[-1,0,0,1],\"threads\":[\"c\",1,1],"
    "\"samples\":[0,1,\"\",6,6,0]}}</script>";

Test(input, a_version_1_page_still_reads) {
  AUTO_PROFILE struct profile *profile = example_parse(version_1_page);
  example_expect_folded(profile, "c;f;f_[k];g_[k] 6\n");
}

Test(input, a_damaged_page_is_refused) {
  const char *edits[][3] = {
      {"\"version\":1", "\"version\":3", "newer sonde"},
      {"\"version\":1", "\"version\":1,\"old\":{}", "comparison"},
      {"[-1,0,0,1]", "[-1,0,1,1]", "\"stacks\""},
      {"[-1,4,1,0,5,2]", "[-1,4,0,0,5,2]", "\"locations\""},
      {"[0,0,1,7,0,8]", "[0,0,2,7,0,8]", "\"lines\""},
      {"6,6,0]", "-6,6,0]", "\"samples\""},
      {"6,6,0]", "6,6]", "\"samples\""},
      {"}}</", "}</", "not valid JSON"},
      {"</script>", "", "cut short"},
      {"sonde-data", "other", "not written by sonde"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(edits); i++) {
    const char *at = strstr(version_1_page, edits[i][0]);
    AUTO_BUFFER struct buffer page = {0};
    buffer_printf(&page, "%.*s%s%s", (int)(at - version_1_page), version_1_page, edits[i][1],
                  at + strlen(edits[i][0]));
    example_expect_refusal(page.data, page.size, edits[i][2]);
  }
}

// The strings "" and "n", and one sample type "n".
#define PPROF_START "\x32\x00\x32\x01n\x0a\x02\x08\x01"

static struct profile *parse_bytes(const void *bytes, size_t size) {
  struct buffer data = {0};
  buffer_append(&data, bytes, size);
  struct profile *profile;
  struct error error;
  cr_assert_eq(profile_parse(&data, NULL, &profile, &error), 0, "%s", error.message);
  return profile;
}

Test(input, damaged_pprof_is_refused) {
  EXPECT_REFUSAL(PPROF_START "\x12\x04\x08\x09\x10\x01", "location 9 is missing");
  EXPECT_REFUSAL(PPROF_START "\x22\x06\x08\x01\x22\x02\x08\x05", "function 5 is missing");
  EXPECT_REFUSAL(PPROF_START "\x2a\x04\x08\x01\x10\x07", "string 7 is missing");
  EXPECT_REFUSAL(PPROF_START "\x12\x04\x10\x01\x10\x01", "2 values, not 1");
  EXPECT_REFUSAL(PPROF_START "\x12\x0b\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "negative");
  EXPECT_REFUSAL(PPROF_START "\x12\x7f\x10", "cut short");
}

Test(input, an_unsymbolized_location_is_named_by_its_module_and_offset) {
  // A mapping "n" at 0x10 with offset 0x20, a location at 0x15, and an unpacked sample.
  static const char bytes[] = PPROF_START "\x1a\x0a\x08\x07\x10\x10\x18\x7f\x20\x20\x28\x01"
                                          "\x22\x06\x08\x09\x10\x07\x18\x15"
                                          "\x12\x04\x08\x09\x10\x03";
  AUTO_PROFILE struct profile *profile = parse_bytes(bytes, sizeof bytes - 1);
  example_expect_folded(profile, "[unnamed];n+0x25 3\n");
}

Test(input, a_pprof_profile_has_a_host_only_if_its_samples_agree) {
  // The strings "host" and "b", and samples whose host is "n" and "b".
  static const char bytes[] = PPROF_START "\x32\x04host\x32\x01"
                                          "b\x12\x08\x10\x01\x1a\x04\x08\x02\x10\x01"
                                          "\x12\x08\x10\x01\x1a\x04\x08\x02\x10\x03";
  AUTO_PROFILE struct profile *one = parse_bytes(bytes, sizeof bytes - 11);
  AUTO_PROFILE struct profile *both = parse_bytes(bytes, sizeof bytes - 1);
  cr_expect_str_eq(profile_info(one)->host, "n");
  cr_expect_str_eq(profile_info(both)->host, "");
}

Test(input, other_kinds_of_file_are_named) {
  EXPECT_REFUSAL("PERFILE2\0\0", "perf's own format");
  EXPECT_REFUSAL("<?xml version=\"1.0\"?><svg/>", "only a picture");
  EXPECT_REFUSAL("heap profile: 1: 2 [3: 4] @ heap/1048576\n", "old text format");
  EXPECT_REFUSAL("\177ELF\2\1\1\0", "not pprof");
}

Test(input, gzip_is_checked) {
  AUTO_BUFFER struct buffer text = {0}, packed = {0};
  for (int i = 0; i < 100000; i++)
    buffer_append_text(&text, "t;f 1\n");
  gzip_compress(&text, &packed);
  gzip_compress(&text, &packed);
  AUTO_PROFILE struct profile *profile = parse_bytes(packed.data, packed.size);
  cr_expect_eq(profile_total(profile), 200000, "both members count");
  example_expect_refusal(packed.data, packed.size - 1, "cut short");
  packed.data[packed.size - 6] ^= 1;
  example_expect_refusal(packed.data, packed.size, "damaged");
}
