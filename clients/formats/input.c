#include "formats/input.h"

#include "base/file.h"
#include "base/text.h"
#include "formats/folded.h"
#include "formats/gzip.h"
#include "formats/page.h"
#include "formats/pprof.h"
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <string.h>
#include <sys/stat.h>

// Limit: rows in one table of a file that is read. Past it: refused.
#define LIMIT_INPUT_TABLE_ROWS 8000000U

int input_check_rows(size_t rows, struct error *error) {
  if (rows <= LIMIT_INPUT_TABLE_ROWS)
    return 0;
  return ERROR(error, -E2BIG, "it has more than %u stacks, samples or names, which is the limit",
               LIMIT_INPUT_TABLE_ROWS);
}

int input_check_limits(const struct profile *profile, struct error *error) {
  if (profile_failed(profile))
    return ERROR(error, -ENOMEM, "out of memory");
  if (profile_total(profile) > INT64_MAX)
    return ERROR(error, -ERANGE, "the counts add up to more than 63 bits can hold");
  struct profile_sizes sizes = profile_sizes(profile);
  return input_check_rows(MAX(sizes.stacks, sizes.samples), error);
}

static int explain(int code, struct error *error) {
  if (code == -EFBIG)
    return ERROR(error, code, "it holds more than %u MiB, which is the limit",
                 LIMIT_PROFILE_FILE_BYTES / MIB);
  if (code == -ENODATA)
    return ERROR(error, code, "its compressed data is cut short; copy the file again");
  if (code == -EBADMSG)
    return ERROR(error, code, "its compressed data is damaged; copy the file again");
  if (code == -EISDIR)
    return ERROR(error, code, "it is a folder; name a profile inside it");
  return ERROR(error, code, "%s", strerror(-code));
}

static void replace_contents(struct buffer *data, struct buffer *contents) {
  buffer_free(data);
  *data = *contents;
  *contents = (struct buffer){0};
}

static bool starts_with(const struct buffer *data, const char *prefix) {
  return data->size >= strlen(prefix) && memcmp(data->data, prefix, strlen(prefix)) == 0;
}

// Windows PowerShell saves redirected text as UTF-16.
static int convert_utf16(struct buffer *data, struct error *error) {
  AUTO_BUFFER struct buffer text = {0};
  size_t in_left = data->size, room = data->size * 2, out_left = room;
  char *in = (char *)data->data, *out = (char *)buffer_reserve(&text, room);
  if (!out)
    return explain(-ENOMEM, error);
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter != (iconv_t)-1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left)
    return ERROR(error, -EILSEQ, "cannot convert it from UTF-16; save it as UTF-8");
  text.size = room - out_left;
  replace_contents(data, &text);
  return 0;
}

static int unwrap(struct buffer *data, struct error *error) {
  if (gzip_is_compressed(data)) {
    AUTO_BUFFER struct buffer expanded = {0};
    int result = gzip_expand(data, &expanded, LIMIT_PROFILE_FILE_BYTES);
    if (result < 0)
      return explain(result, error);
    replace_contents(data, &expanded);
  }
  if (starts_with(data, "\xff\xfe") || starts_with(data, "\xfe\xff"))
    return convert_utf16(data, error);
  return 0;
}

static bool opens_with(const char *text, const char *tag) {
  return strncasecmp(text, tag, strlen(tag)) == 0;
}

static int parse_text(struct profile *profile, char *text, struct error *error) {
  const char *start = text + strspn(text, "\xef\xbb\xbf \t\r\n");
  if (opens_with(start, "<svg") || opens_with(start, "<?xml"))
    return ERROR(error, -EINVAL, "an SVG is only a picture; give a .html, .pb.gz or .folded file");
  if (opens_with(start, "<!doctype") || opens_with(start, "<html") || opens_with(start, "<!--"))
    return page_read(profile, text, error);
  if (opens_with(start, "heap profile:") || opens_with(start, "goroutine profile:"))
    return ERROR(error, -EINVAL,
                 "it is pprof's old text format; convert it with `go tool pprof -proto` first");
  return folded_read(profile, text, error);
}

static int parse(struct profile *profile, struct buffer *data, const char *value,
                 struct error *error) {
  if (starts_with(data, "PERFILE2"))
    return ERROR(error, -EINVAL,
                 "it is perf's own format; convert it with "
                 "`perf script report stackcollapse` first");
  // Every pprof file has a zero byte: the length of its first string.
  if (data->size && memchr(data->data, 0, data->size))
    return pprof_read(profile, data->data, data->size, value, error);
  buffer_text(data);
  int result =
      data->failed ? explain(-ENOMEM, error) : parse_text(profile, (char *)data->data, error);
  const char *counted = profile_info(profile)->count_name;
  if (result == 0 && value && strcasecmp(value, counted) != 0)
    return ERROR(error, -ENOENT, "it has no value \"%s\", only %s", value, counted);
  return result;
}

int profile_parse(struct buffer *data, const char *value, struct profile **profile,
                  struct error *error) {
  *profile = NULL;
  AUTO_PROFILE struct profile *parsed = profile_new();
  int result = parsed ? unwrap(data, error) : explain(-ENOMEM, error);
  if (result == 0)
    result = parse(parsed, data, value, error);
  if (result == 0)
    result = input_check_limits(parsed, error);
  if (result < 0) {
    text_make_printable(error->message);
    return result;
  }
  *profile = parsed;
  parsed = NULL;
  return 0;
}

static int read_contents(int fd, struct buffer *data) {
  struct stat status;
  if (fstat(fd, &status) == 0 && status.st_size > LIMIT_PROFILE_FILE_BYTES)
    return -EFBIG;
  return file_read_all(fd, data, LIMIT_PROFILE_FILE_BYTES);
}

int profile_read(const char *path, const char *value, struct profile **profile,
                 struct error *error) {
  *profile = NULL;
  bool is_standard = strcmp(path, "-") == 0;
  const char *name = is_standard ? "standard input" : path;
  AUTO_BUFFER struct buffer data = {0};
  AUTO_CLOSE int fd = is_standard ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
  int result = fd < 0 ? -errno : read_contents(fd, &data);
  result = result < 0 ? explain(result, error) : profile_parse(&data, value, profile, error);
  if (result < 0)
    return ERROR(error, result, "cannot read %s: %s", name, error->message);

  struct profile_info info = *profile_info(*profile);
  if (!*info.title) {
    info.title = basename(name);
    profile_set_info(*profile, &info);
  }
  return 0;
}
