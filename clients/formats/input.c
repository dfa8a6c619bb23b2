#include "formats/input.h"

#include "base/log.h"
#include "base/text.h"
#include "formats/capture_file.h"
#include "formats/folded.h"
#include "formats/page.h"
#include "formats/pprof.h"
#include "formats/viewer_json.h"
#include "profile/heap_profile.h"
#include "profile/merge.h"
#include "profile/resymbolizer.h"
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <string.h>

enum {
  SNIFFED_BYTES = 256 * KIB
};

static enum profile_times times_needed(const struct input_options *options) {
  return options->needs_no_times            ? PROFILE_TIMES_NONE
         : options->needs_only_coarse_times ? PROFILE_TIMES_COARSE
                                            : PROFILE_TIMES_EXACT;
}

// Windows PowerShell saves redirected text as UTF-16.
static int convert_utf16(struct input_stream *stream, struct error *error) {
  int result = input_stream_fill_all(stream, error);
  if (result < 0)
    return result;
  AUTO_BUFFER struct buffer data = stream->window;
  stream->window = (struct buffer){0};
  size_t in_left = data.size, room = data.size * 2, out_left = room;
  char *in = (char *)data.data, *out = (char *)buffer_reserve(&stream->window, room);
  if (!out)
    return ERROR(error, -ENOMEM, "out of memory");
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter != (iconv_t)-1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  stream->window.size = room - out_left;
  return in_left ? ERROR(error, -EILSEQ, "cannot convert it from UTF-16; save it as UTF-8") : 0;
}

static bool opens_with(const char *text, const char *tag) {
  return strncasecmp(text, tag, strlen(tag)) == 0;
}

static int parse_whole(struct profile *profile, struct input_stream *stream,
                       int (*read)(struct profile *profile, const char *text, struct error *error),
                       struct error *error) {
  int result = input_stream_fill_all(stream, error);
  const char *text = buffer_text(&stream->window);
  return result < 0              ? result
         : stream->window.failed ? ERROR(error, -ENOMEM, "out of memory")
                                 : read(profile, text, error);
}

static int parse_text(struct profile *profile, struct input_stream *stream, struct error *error) {
  const char *start = buffer_text(&stream->window);
  start += strspn(start, "\xef\xbb\xbf \t\r\n");
  if (opens_with(start, "<svg") || opens_with(start, "<?xml"))
    return ERROR(error, -EINVAL,
                 "an SVG is only a picture; give a .sonde, .html, .pb.gz or .folded file");
  if (opens_with(start, "<!doctype") || opens_with(start, "<html") || opens_with(start, "<!--"))
    return parse_whole(profile, stream, page_read, error);
  if (start[0] == '{' && start[1 + strspn(start + 1, " \t\r\n")] == '"')
    return parse_whole(profile, stream, viewer_json_read, error);
  if (opens_with(start, "heap profile:") || opens_with(start, "goroutine profile:"))
    return ERROR(error, -EINVAL,
                 "it is pprof's old text format; convert it with `go tool pprof -proto` first");
  return folded_read(profile, stream, error);
}

// Every pprof file has a zero byte, the length of its first string. In a large one that may come
// late, but there the tags of its first fields give it away.
static bool is_binary(const struct input_stream *stream) {
  const struct buffer *start = &stream->window;
  return start->size && (memchr(start->data, 0, start->size) ||
                         (!stream->has_ended &&
                          (memchr(start->data, '\x08', 256) || memchr(start->data, '\x12', 256))));
}

static uint64_t time_of(const struct profile_sample *sample) {
  return sample->time_ns;
}

static int choose_value(struct profile *profile, const char *value, struct error *error) {
  struct profile_info info = *profile_info(profile);
  // The value of memory is chosen last, after any merging.
  if (profile_is_whole_heap(profile))
    return heap_value_parse(value, &(enum heap_value){0}, error);
  if (!value || (*info.event_name && strcasecmp(value, info.event_name) == 0))
    return 0;
  if (*info.time_name && strcasecmp(value, info.time_name) == 0) {
    profile_set_counts(profile, time_of);
    info.count_name = info.time_name;
    info.count_unit = "nanoseconds";
    info.time_name = "";
  } else if (strcasecmp(value, info.count_name) != 0) {
    return ERROR(error, -ENOENT, "it has no value \"%s\", only %s%s%s%s%s", value, info.count_name,
                 *info.time_name ? ", " : "", info.time_name, *info.event_name ? ", " : "",
                 info.event_name);
  }
  info.event_name = "";
  profile_set_info(profile, &info);
  return 0;
}

static int parse(struct profile **profile, struct input_stream *stream,
                 const struct input_options *options, struct error *error) {
  int result = input_stream_fill(stream, SNIFFED_BYTES, error);
  if (result == 0 && (input_stream_starts_with(stream, "\xff\xfe") ||
                      input_stream_starts_with(stream, "\xfe\xff")))
    result = convert_utf16(stream, error);
  if (result < 0)
    return result;
  if (input_stream_starts_with(stream, "PERFILE2"))
    return ERROR(error, -EINVAL,
                 "it is perf's own format; convert it with "
                 "`perf script report stackcollapse` first");
  // It is filtered as it is read, so that a part of a long capture keeps all of its detail.
  if (input_stream_starts_with(stream, CAPTURE_FILE_MAGIC))
    return capture_file_read(*profile, stream, &options->filter, times_needed(options),
                             options->symbols, error)
               ?: choose_value(*profile, options->value, error);
  result = is_binary(stream) ? pprof_read(*profile, stream, options->value, error)
                             : parse_text(*profile, stream, error)
                                   ?: choose_value(*profile, options->value, error);
  result = result ?: input_check_limits(*profile, error);
  // Files that were made to be shared wait for no debuginfod server unless they are to be named.
  if (result == 0 && options->symbols && options->symbols->debug_dirs)
    result = profile_resymbolize(profile, options->symbols, error);
  return result ?: profile_filter_apply(profile, &options->filter, error);
}

static int parse_stream(struct input_stream *stream, const struct input_options *options,
                        struct profile **profile, struct error *error) {
  *profile = profile_new();
  int result =
      *profile ? parse(profile, stream, options, error) : ERROR(error, -ENOMEM, "out of memory");
  if (result == 0 && (result = input_bound_calls(*profile, stream->file_size, error)) == 0)
    return 0;
  text_make_printable(error->message);
  profile_free(*profile);
  *profile = NULL;
  return result;
}

static int choose_heap_value(struct profile **profile, const char *name, struct error *error) {
  enum heap_value value;
  if (!profile_is_whole_heap(*profile))
    return 0;
  int result = heap_value_parse(name, &value, error);
  if (result == 0 && profile_choose_heap_value(profile, value) < 0)
    result = ERROR(error, -ENOMEM, "out of memory");
  if (result < 0) {
    profile_free(*profile);
    *profile = NULL;
  }
  return result;
}

int profile_parse(struct buffer *data, const char *value, struct profile **profile,
                  struct error *error) {
  *profile = NULL;
  CLEANUP(input_stream_close) struct input_stream stream;
  return input_stream_open_memory(&stream, data, error)
             ?: parse_stream(&stream, &(struct input_options){value}, profile, error)
             ?: choose_heap_value(profile, value, error);
}

static const char *name_of(const char *path) {
  return strcmp(path, "-") == 0 ? "standard input" : path;
}

static int read_one(const char *path, const struct input_options *options, struct profile **profile,
                    struct error *error) {
  const char *name = name_of(path);
  AUTO_CLOSE int fd =
      name != path ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
  if (fd < 0)
    return ERROR(error, -errno, "cannot read %s: %m", name);
  CLEANUP(input_stream_close) struct input_stream stream;
  int result =
      input_stream_open(&stream, fd, error) ?: parse_stream(&stream, options, profile, error);
  if (result < 0)
    return ERROR(error, result, "cannot %s %s: %s", result == -EDOM ? "filter" : "read", name,
                 error->message);

  struct profile_info info = *profile_info(*profile);
  if (info.is_partial)
    log_info("%s is incomplete: %s", name, info.quality);
  if (!profile_filter_is_empty(&options->filter) && !profile_sizes(*profile).samples)
    log_info("no sample of %s passes the filters", name);
  if (!*info.title) {
    info.title = basename(name);
    profile_set_info(*profile, &info);
  }
  return 0;
}

int profile_read_all(char *const *paths, size_t count, const struct input_options *options,
                     struct profile **profile, struct error *error) {
  *profile = NULL;
  AUTO_PROFILE struct profile *all = NULL;
  int result = read_one(paths[0], options, &all, error);
  for (size_t i = 1; result == 0 && i < count; i++) {
    AUTO_PROFILE struct profile *next = NULL;
    if ((result = read_one(paths[i], options, &next, error)) < 0)
      break;
    if ((result = profile_merge(&all, &next, i, !options->needs_no_times, error)
                      ?: input_check_limits(all, error)) < 0)
      error_format(error, "cannot merge %s: %s", name_of(paths[i]), error->message);
  }
  if (result < 0 || (result = choose_heap_value(&all, options->value, error)) < 0)
    return result;
  if (profile_info(all)->was_folded)
    log_info("to bound memory, times are coarser or the rarest stacks are folded under %s",
             PROFILE_RARE_NAME);
  profile_weigh_by_time(all);
  *profile = all;
  all = NULL;
  return 0;
}
