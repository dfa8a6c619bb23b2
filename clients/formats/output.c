#include "formats/output.h"

#include "base/text.h"
#include "formats/folded.h"
#include "formats/page.h"
#include "formats/pprof.h"
#include "formats/svg.h"
#include <errno.h>
#include <string.h>

struct profile_format {
  const char *extension;
  int (*write)(const struct profile *profile, const struct profile *old, struct buffer *out,
               struct error *error);
};

static const struct profile_format formats[] = {
    {".folded", folded_write}, {".html", page_write},   {".svg", svg_write},
    {".pb.gz", pprof_write},   {".pprof", pprof_write},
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
                 ".folded, .pb.gz or .pprof",
                 path);
  return format;
}

const struct profile_format *comparison_format_for(const char *path, struct error *error) {
  const struct profile_format *format = find_format(path);
  if (format && format->write != pprof_write)
    return format;
  error_format(
      error, "cannot write a comparison as \"%s\"; name a file that ends in .html, .svg or .folded",
      path);
  return NULL;
}

bool profile_format_has_lines(const struct profile_format *format) {
  return format->write == pprof_write || format->write == page_write;
}

bool profile_format_has_times(const struct profile_format *format) {
  return format->write == page_write;
}

int comparison_write(const struct profile *profile, const struct profile *old,
                     const struct profile_format *format, struct output_file *file,
                     struct error *error) {
  AUTO_BUFFER struct buffer out = {0};
  out.failed = profile_failed(profile) || (old && profile_failed(old));
  int result = out.failed ? 0 : format->write(profile, old, &out, error);
  if (result == 0 && out.failed)
    result = ERROR(error, -ENOMEM, "out of memory");
  return result < 0 ? result : output_file_commit(file, out.data, out.size, error);
}

int profile_write(const struct profile *profile, const struct profile_format *format,
                  struct output_file *file, struct error *error) {
  return comparison_write(profile, NULL, format, file, error);
}
