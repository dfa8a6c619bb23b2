#include "capture/destinations.h"

#include "base/log.h"
#include <errno.h>
#include <string.h>

enum {
  HOTTEST_ROWS = 10
};

struct destination {
  const char *path;
  const struct profile_format *format; // NULL for the statistics
  struct output_file *file;
  bool is_written;
};

int destinations_init(struct destinations *destinations, int argc) {
  *destinations =
      (struct destinations){calloc((size_t)argc + 1, sizeof *destinations->all),
                            .symbols = {.source_lines = true, .inlined_frames_only = true}};
  return destinations->all ? 0 : -ENOMEM;
}

void destinations_free(struct destinations *destinations) {
  for (size_t i = 0; i < destinations->count; i++)
    output_file_free(destinations->all[i].file);
  free(destinations->all);
}

static int add_profile(struct destinations *destinations, const char *path, struct error *error) {
  const struct profile_format *format = profile_format_for(path, error);
  if (!format)
    return -EINVAL;
  destinations->all[destinations->count++] = (struct destination){path, format};
  destinations->profile_count++;
  // Reading line tables takes time, and keeping times takes memory.
  if (profile_format_has_lines(format))
    destinations->symbols.inlined_frames_only = false;
  enum profile_times times = profile_format_times(format);
  destinations->times = MAX(destinations->times, times);
  return 0;
}

int destinations_parse(struct destinations *destinations, int option, const char *value,
                       struct error *error) {
  switch (option) {
  case 'o':
    return add_profile(destinations, value, error);
  case OPTION_STATS:
    destinations->all[destinations->count++] = (struct destination){value};
    return 0;
  case 'q':
    destinations->is_quiet = true;
    return 0;
  default:
    return symbol_option_parse(option, value, &destinations->symbols, error);
  }
}

int destinations_check(struct destinations *destinations, struct error *error) {
  if (!destinations->profile_count)
    add_profile(destinations, "sonde.html", error);
  for (size_t i = 0; i < destinations->count; i++)
    for (size_t j = 0; j < i; j++)
      if (strcmp(destinations->all[i].path, destinations->all[j].path) == 0)
        return ERROR(error, -EINVAL, "two outputs cannot both go to %s", destinations->all[i].path);
  return 0;
}

int destinations_open(struct destinations *destinations, struct error *error) {
  int result = 0;
  for (size_t i = 0; result >= 0 && i < destinations->count; i++)
    result = output_file_open(destinations->all[i].path, &destinations->all[i].file, error);
  return result;
}

bool destinations_write(struct destinations *destinations, const struct profile *profile,
                        const struct buffer *statistics) {
  bool has_failed = false;
  for (struct destination *at = destinations->all; at < destinations->all + destinations->count;
       at++) {
    struct error error;
    int result = at->format ? profile_write(profile, at->format, at->file, &error)
                 : statistics->failed
                     ? ERROR(&error, -ENOMEM, "out of memory")
                     : output_file_commit(at->file, statistics->data, statistics->size, &error);
    at->is_written = result >= 0;
    has_failed |= result < 0;
    if (result < 0)
      log_error("%s", error.message);
  }
  return !has_failed;
}

void destinations_list(const struct destinations *destinations, const struct profile *profile) {
  if (!destinations->is_quiet && profile_total(profile))
    profile_print_hottest(profile, HOTTEST_ROWS, stderr);
}

void destinations_sum_up(const struct destinations *destinations, const struct profile *profile) {
  if (destinations->is_quiet)
    return;
  AUTO_BUFFER struct buffer written = {0};
  for (size_t i = 0; i < destinations->count; i++)
    if (destinations->all[i].is_written && strcmp(destinations->all[i].path, "-") != 0)
      buffer_printf(&written, "%s%s", written.size ? ", " : "", destinations->all[i].path);
  if (written.size)
    log_info("wrote %s", buffer_text(&written));
  log_info("%s", profile_info(profile)->quality);
}
