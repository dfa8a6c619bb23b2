#include "formats/output.h"

#include "base/log.h"
#include "base/text.h"
#include "formats/capture_file.h"
#include "formats/folded.h"
#include "formats/page.h"
#include "formats/pprof.h"
#include "formats/svg.h"
#include "formats/viewer_json.h"
#include "profile/copier.h"
#include <errno.h>
#include <string.h>

struct profile_format {
  const char *extension;
  profile_writer *write;
  enum profile_times times;
  bool has_lines, compares;
};

static const struct profile_format formats[] = {
    {".folded", folded_write, .compares = true},
    {".html", page_write, PROFILE_TIMES_COARSE, .has_lines = true, .compares = true},
    {".svg", svg_write, .compares = true},
    {".pb.gz", pprof_write, .has_lines = true},
    {".pprof", pprof_write, .has_lines = true},
    {".sonde", capture_file_write, PROFILE_TIMES_EXACT, .has_lines = true},
    {".speedscope.json", speedscope_write, PROFILE_TIMES_EXACT, .has_lines = true},
    {".firefox.json", firefox_write, PROFILE_TIMES_EXACT, .has_lines = true},
};

static const struct profile_format *find_format(const char *path) {
  size_t length = strlen(path);
  for (size_t i = 0; i < ARRAY_SIZE(formats); i++) {
    size_t tail = strlen(formats[i].extension);
    if (length >= tail && strcasecmp(path + length - tail, formats[i].extension) == 0)
      return &formats[i];
  }
  // A shell's process substitution is /dev/fd/N.
  bool is_stream = strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0 ||
                   strcmp(path, "/dev/null") == 0 || text_starts_with(path, "/dev/fd/");
  return is_stream ? &formats[0] : NULL;
}

const struct profile_format *profile_format_for(const char *path, struct error *error) {
  const struct profile_format *format = find_format(path);
  if (!format)
    error_format(error,
                 "cannot tell a format from \"%s\"; name a file that ends in .html, .svg, "
                 ".sonde, .folded, .pb.gz, .pprof, .speedscope.json or .firefox.json",
                 path);
  return format;
}

const struct profile_format *comparison_format_for(const char *path, struct error *error) {
  const struct profile_format *format = find_format(path);
  if (format && format->compares)
    return format;
  error_format(
      error, "cannot write a comparison as \"%s\"; name a file that ends in .html, .svg or .folded",
      path);
  return NULL;
}

bool profile_format_has_lines(const struct profile_format *format) {
  return format->has_lines;
}

enum profile_times profile_format_times(const struct profile_format *format) {
  return format->times;
}

bool profile_format_has_waits(const struct profile_format *format) {
  return format->write == capture_file_write || format->write == page_write;
}

bool profile_format_is_streamed(const struct profile_format *format) {
  return format->write == capture_file_write;
}

static int write_once(const struct profile *profile, const struct profile *old,
                      profile_writer *write, struct buffer *out, struct error *error) {
  buffer_free(out);
  out->failed = profile_failed(profile) || (old && profile_failed(old));
  int result = out->failed ? 0 : write(profile, old, out, error);
  return result == 0 && out->failed ? ERROR(error, -ENOMEM, "out of memory") : result;
}

static bool is_too_large(int result) {
  return result == -EFBIG || result == -E2BIG || result == -ENOMEM;
}

// Returns whether that made it smaller.
static bool fold_further(struct profile *profile) {
  if (!profile || profile_failed(profile))
    return false;
  struct profile_sizes before = profile_sizes(profile);
  profile_fold(profile);
  struct profile_sizes after = profile_sizes(profile);
  return MAX(after.stacks, after.samples) < MAX(before.stacks, before.samples);
}

int profile_encode(const struct profile *profile, const struct profile *old, profile_writer *write,
                   struct buffer *out, struct error *error) {
  int result = write_once(profile, old, write, out, error);
  if (!is_too_large(result) || profile_failed(profile) || (old && profile_failed(old)))
    return result;
  buffer_free(out);
  AUTO_PROFILE struct profile *folded = profile_copy(profile);
  AUTO_PROFILE struct profile *folded_old = old ? profile_copy(old) : NULL;
  for (bool is_smaller = folded && (folded_old || !old); is_smaller && is_too_large(result);) {
    is_smaller = fold_further(folded);
    is_smaller |= fold_further(folded_old);
    result = write_once(folded, folded_old, write, out, error);
  }
  if (result == 0)
    log_info("an output would have been too large, so its rarest stacks are folded under %s",
             PROFILE_RARE_NAME);
  return result;
}

int comparison_write(const struct profile *profile, const struct profile *old,
                     const struct profile_format *format, struct output_file *file,
                     struct error *error) {
  AUTO_BUFFER struct buffer out = {0};
  int result = profile_encode(profile, old, format->write, &out, error);
  return result < 0 ? result : output_file_commit(file, out.data, out.size, error);
}

int profile_write(const struct profile *profile, const struct profile_format *format,
                  struct output_file *file, struct error *error) {
  return comparison_write(profile, NULL, format, file, error);
}
