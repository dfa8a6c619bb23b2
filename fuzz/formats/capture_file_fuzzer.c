// The input is the records of a .sonde file. They get a header and a true checksum, which no
// mutation would find. What is accepted must filter, and be written and read back with its sums and
// waits, and those must be listed and drawn.
#include "formats/capture_file.h"
#include "formats/input.h"
#include "formats/output.h"
#include "formats/page.h"
#include "formats/viewer_json.h"
#include "formats/wait_listing.h"
#include "fuzz/harness.h"
#include <assert.h>
#include <zlib.h>

static int parse_time(const char *text, UNUSED const struct profile_info *info, uint64_t *since_ns,
                      UNUSED struct error *error) {
  *since_ns = strtoull(text, NULL, 10);
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  AUTO_BUFFER struct buffer file = {0};
  const uint32_t words[] = {CAPTURE_FILE_VERSION, (uint32_t)size,
                            (uint32_t)crc32(0, data, (uInt)size)};
  buffer_append_text(&file, CAPTURE_FILE_MAGIC);
  buffer_append(&file, words, sizeof words);
  buffer_append(&file, data, size);
  AUTO_PROFILE struct profile *profile = NULL, *copy = NULL;
  struct error error;
  if (profile_parse(&file, NULL, &profile, &error) < 0)
    return 0;
  capture_file_write(profile, NULL, &file, &error);
  UNUSED int result = profile_parse(&file, NULL, &copy, &error);
  assert(result == 0 && profile_total(copy) == profile_total(profile) &&
         profile_sums(copy)->time_ns == profile_sums(profile)->time_ns);
  assert(profile_waits(copy)->count <= profile_waits(profile)->count &&
         profile_waits(copy)->dropped == profile_waits(profile)->dropped);
  // Compiling the patterns that tell waits apart would take most of the time.
  if (profile_waits(profile)->count) {
    struct wait_listing_options options = {
        .rows = 3, .columns = 60, .as_json = size % 4 == 0, .shows_whole_stacks = size % 4 == 1};
    result = wait_listing_write(profile, &options, &file, &error);
    assert(result == 0);
    static profile_writer *const writers[] = {page_write, speedscope_write, firefox_write};
    buffer_clear(&file);
    // The Firefox Profiler's file has a sample for each piece of a span, however long.
    if (size % 3 < 2 || profile_total(profile) < 100000)
      writers[size % 3](profile, NULL, &file, &error);
  }

  struct profile_filter filter = {.from = "1000000", .to = "90000000", .parse_time = parse_time};
  if (profile_filter_apply(&copy, &filter, &error) == 0)
    assert(profile_total(copy) <= profile_total(profile));
  return 0;
}
