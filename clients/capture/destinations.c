#include "capture/destinations.h"

#include "base/clock.h"
#include "base/log.h"
#include "capture/quality.h"
#include <errno.h>
#include <string.h>

// Limit: how far a `.sonde` file lags behind what the client has received. Past it: it is written.
#define LIMIT_UNSAVED_MS 1000U

enum {
  HOTTEST_ROWS = 10,
  UNSAVED_SHARE = 8, // of the rows that memory allows, so that they are saved long before any fold
};

struct destination {
  const char *path;
  const struct profile_format *format; // NULL for the statistics
  struct output_file *file;
  bool is_written;
  struct error failure; // of a .sonde file while the capture went on; or empty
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
  aggregate_clear(&destinations->unsaved);
  capture_writer_free(&destinations->writer);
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

bool destinations_use_standard_output(const struct destinations *destinations) {
  for (size_t i = 0; i < destinations->count; i++)
    if (strcmp(destinations->all[i].path, "-") == 0)
      return true;
  return false;
}

int destinations_open(struct destinations *destinations, struct error *error) {
  int result = 0;
  for (size_t i = 0; result >= 0 && i < destinations->count; i++)
    result = output_file_open(destinations->all[i].path, &destinations->all[i].file, error);
  return result;
}

static bool is_streamed(const struct destination *destination) {
  return destination->format && profile_format_is_streamed(destination->format);
}

void destinations_follow(struct destinations *destinations, struct capture *capture) {
  capture->symbols = destinations->symbols;
  // An allocation's weight is known only at the end.
  if (capture->mode == CAPTURE_MODE_MEMORY) {
    capture->times = destinations->times;
    return;
  }
  for (struct destination *at = destinations->all; at < destinations->all + destinations->count;
       at++) {
    enum profile_times times =
        at->format && !is_streamed(at) ? profile_format_times(at->format) : PROFILE_TIMES_NONE;
    capture->times = MAX(capture->times, times);
    destinations->is_following |= is_streamed(at);
  }
  sample_table_keep_times(&destinations->unsaved.table, PROFILE_TIMES_EXACT);
  capture->recording.copy = destinations->is_following ? &destinations->unsaved : NULL;
}

// One that fails keeps what it has, and the capture goes on for the other outputs.
static void append_to_streamed(struct destinations *destinations, const struct buffer *blocks) {
  for (struct destination *at = destinations->all; at < destinations->all + destinations->count;
       at++) {
    struct error error;
    if (!is_streamed(at) || at->failure.message[0])
      continue;
    if (blocks->failed)
      error_format(&at->failure, "cannot write all of %s: out of memory", at->path);
    else if (output_file_append(at->file, blocks->data, blocks->size, &error) < 0)
      at->failure = error;
  }
}

void destinations_save(struct destinations *destinations, struct capture *capture) {
  uint64_t now_ns = clock_now_ns(), elapsed_ns = now_ns - capture->run.start_ns;
  // A young capture is saved more often, so that a kill never loses most of it.
  uint64_t interval_ns = MIN(elapsed_ns / 4, LIMIT_UNSAVED_MS * NS_PER_MS);
  bool is_due = capture->call.is_done ||
                !profile_rows_fit(UNSAVED_SHARE * destinations->unsaved.table.stack_count) ||
                now_ns - destinations->saved_ns >= interval_ns;
  if (!destinations->is_following || !is_due ||
      (destinations->saved_ns && !destinations->unsaved.table.row_count &&
       !destinations->unsaved.table.waits.count))
    return;
  destinations->saved_ns = now_ns;
  CLEANUP(aggregate_clear) struct aggregate samples = aggregate_take(&destinations->unsaved);
  AUTO_PROFILE struct profile *part = capture_name_samples(capture, &samples, &(struct quality){0});
  AUTO_BUFFER struct buffer blocks = {.failed = !part};
  if (part) {
    struct profile_info info = *profile_info(part);
    info.duration_ns = elapsed_ns;
    profile_set_info(part, &info);
    capture_writer_add(&destinations->writer, part, &blocks);
  }
  append_to_streamed(destinations, &blocks);
}

static int write_one(const struct destinations *destinations, const struct destination *destination,
                     const struct profile *profile, const struct buffer *statistics,
                     struct error *error) {
  if (destination->failure.message[0])
    return ERROR(error, -EIO, "%s", destination->failure.message);
  if (destinations->is_following && is_streamed(destination))
    return output_file_commit(destination->file, "", 0, error);
  if (destination->format)
    return profile_write(profile, destination->format, destination->file, error);
  return statistics->failed
             ? ERROR(error, -ENOMEM, "out of memory")
             : output_file_commit(destination->file, statistics->data, statistics->size, error);
}

bool destinations_write(struct destinations *destinations, const struct profile *profile,
                        const struct buffer *statistics) {
  if (destinations->is_following) {
    AUTO_BUFFER struct buffer blocks = {0};
    capture_writer_finish(&destinations->writer, profile, &blocks);
    append_to_streamed(destinations, &blocks);
  }
  bool has_failed = false;
  for (struct destination *at = destinations->all; at < destinations->all + destinations->count;
       at++) {
    struct error error;
    at->is_written = write_one(destinations, at, profile, statistics, &error) >= 0;
    has_failed |= !at->is_written;
    if (!at->is_written)
      log_error("%s", error.message);
  }
  return !has_failed;
}

void destinations_list(const struct destinations *destinations, const struct profile *profile) {
  if (!destinations->is_quiet && profile_total(profile))
    profile_print_hottest(profile, HOTTEST_ROWS, stderr);
  for (size_t i = 0;
       !destinations->is_quiet && profile_waits(profile)->count && i < destinations->count; i++) {
    const struct destination *at = &destinations->all[i];
    if (at->is_written && at->format && profile_format_has_waits(at->format)) {
      log_info("for the longest waits and who ended them, run `sonde waits %s`", at->path);
      break;
    }
  }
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
