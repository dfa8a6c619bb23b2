// Reads any bytes as `sonde report` does, which reaches every reader. What
// is accepted goes through every writer, and must read back with the same total.
#include "formats/detail_listing.h"
#include "formats/folded.h"
#include "formats/input.h"
#include "formats/output.h"
#include "formats/page.h"
#include "formats/pprof.h"
#include "formats/svg.h"
#include "formats/viewer_json.h"
#include "fuzz/harness.h"
#include <assert.h>
#include <errno.h>

static struct profile *read_back(const struct profile *profile, struct buffer *file) {
  struct profile *copy;
  struct error error;
  UNUSED int result = profile_parse(file, profile_info(profile)->count_name, &copy, &error);
  assert(result == 0 && profile_total(copy) == profile_total(profile));
  buffer_clear(file);
  return copy;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  AUTO_BUFFER struct buffer file = {0};
  AUTO_PROFILE struct profile *profile = NULL;
  struct error error;
  buffer_append(&file, data, size);
  if (profile_parse(&file, NULL, &profile, &error) < 0)
    return 0;

  buffer_clear(&file);
  if (pprof_write(profile, NULL, &file, &error) < 0)
    return 0;
  AUTO_PROFILE struct profile *copy = read_back(profile, &file);
  if (page_write(profile, NULL, &file, &error) == 0) {
    AUTO_PROFILE struct profile *page = read_back(profile, &file);
    assert(profile_info(page)->slot_ns >= profile_info(profile)->slot_ns);
  }

  profile_writer *viewer_write = size % 2 ? speedscope_write : firefox_write;
  // A long wait becomes many of the Firefox Profiler's samples.
  if (profile_total(profile) < 100000 && viewer_write(profile, NULL, &file, &error) == 0) {
    AUTO_PROFILE struct profile *again = NULL;
    UNUSED int result = profile_parse(&file, NULL, &again, &error);
    assert(result == 0 || result == -ERANGE);
  }
  buffer_clear(&file);

  const struct profile *old = size % 2 ? copy : NULL;
  struct listing_options options = {.rows = 5, .as_json = size % 3 == 0, .has_heading = true};
  folded_write(profile, old, &file, &error);
  svg_write(profile, old, &file, &error);
  listing_write(profile, old, &options, &file, &error);
  detail_listing_write(profile, &options, &(struct detail_options){.callers_of = "a"}, &file,
                       &error);
  return 0;
}
