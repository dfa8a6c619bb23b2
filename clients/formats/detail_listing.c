#include "formats/detail_listing.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "profile/function_detail.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <regex.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

// Limit: functions that `--callers` or `--lines` shows for a pattern. Past it: the hottest are
// shown.
#define LIMIT_DETAIL_FUNCTIONS 10U
// Limit: a source file. Past it: its lines are listed without their text.
#define LIMIT_SOURCE_FILE_BYTES (64 * MIB)

enum {
  CONTEXT_LINES = 2,
  SHOWN_LINE_BYTES = 200,
};

// The file that was last asked for.
struct source_file {
  const char *path;
  struct buffer text;
  bool is_newer;   // than the capture
  uint32_t number; // of the line at `offset`
  size_t offset;
};

struct lister {
  const struct profile *profile;
  const struct listing_options *options;
  const struct detail_options *details;
  struct ranking ranking;
  struct source_file source;
  struct buffer *out;
  struct json_builder json;
  bool has_lines;
};

static void lister_free(struct lister *lister) {
  ranking_free(&lister->ranking);
  buffer_free(&lister->source.text);
  json_builder_free(&lister->json);
}

static double percent(const struct lister *lister, uint64_t weight) {
  return 100 * ranking_share(&lister->ranking, SIDE_NEW, weight);
}

static void append_function(struct lister *lister, const struct call_frame *frame) {
  buffer_printf(lister->out, "%s%s%s\n", frame->name, *frame->module ? "  " : "", frame->module);
}

static void list_neighbours(struct lister *lister, json_object *parent, const char *key,
                            const struct neighbour *all, size_t count) {
  size_t shown = MIN(count, lister->options->rows);
  json_object *list = parent ? json_add(&lister->json, parent, key, json_object_new_array()) : NULL;
  if (!parent)
    buffer_printf(lister->out, "\n  Total  %c%s%s\n", 'C', key + 1, count ? "" : ": none");
  for (size_t i = 0; i < shown; i++)
    if (parent) {
      json_object *row = json_add(&lister->json, list, NULL, json_object_new_object());
      json_add_text(&lister->json, row, "name", all[i].frame->name);
      json_add_text(&lister->json, row, "module", all[i].frame->module);
      listing_add_weight(&lister->json, row, "total", lister->profile, all[i].weight);
    } else {
      buffer_printf(lister->out, "%6.1f%%  ", percent(lister, all[i].weight));
      append_function(lister, all[i].frame);
    }
  if (!parent && shown < count)
    buffer_printf(lister->out, "         and %zu more\n", count - shown);
}

static int list_calls(struct lister *lister, const struct ranked_function *row, json_object *json) {
  CLEANUP(neighbours_free) struct neighbours found = {0};
  if (neighbours_find(&found, &lister->ranking, row->frame) < 0)
    return -ENOMEM;
  list_neighbours(lister, json, "callers", found.callers, found.caller_count);
  list_neighbours(lister, json, "callees", found.callees, found.callee_count);
  return 0;
}

static bool try_source(struct lister *lister, const char *folder, const char *name) {
  char path[PATH_MAX];
  struct stat status;
  snprintf(path, sizeof path, "%s%s%s", folder, *folder ? "/" : "", name);
  // The path is a profile's word, and opening a device can have effects.
  AUTO_CLOSE int fd = stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_size
                          ? open(path, O_RDONLY | O_CLOEXEC)
                          : -1;
  if (fd < 0 || file_read_all(fd, &lister->source.text, (size_t)LIMIT_SOURCE_FILE_BYTES) < 0) {
    buffer_free(&lister->source.text);
    return false;
  }
  uint64_t start_ns = profile_info(lister->profile)->start_unix_ns;
  lister->source.is_newer = start_ns && timespec_ns(status.st_mtim) > start_ns;
  return true;
}

// Under the folder, the longest end of the path wins.
static void open_source(struct lister *lister, const char *path) {
  const char *folder = lister->details->source_dir;
  buffer_free(&lister->source.text);
  lister->source = (struct source_file){path, .number = 1};
  for (const char *end = path; folder && end && *path; end = strchr(end + 1, '/'))
    if (try_source(lister, folder, end))
      return;
  try_source(lister, "", path);
}

// Lines are asked for in order. False if the file has no such line.
static bool source_line(struct source_file *source, uint32_t number,
                        char out[static SHOWN_LINE_BYTES]) {
  const char *text = buffer_text(&source->text);
  for (; source->number < number && text[source->offset]; source->number++) {
    source->offset += strcspn(text + source->offset, "\n");
    source->offset += text[source->offset] != 0;
  }
  size_t size = 0;
  for (const char *at = text + source->offset;
       *at && !strchr("\r\n", *at) && size + 8 < SHOWN_LINE_BYTES; at++)
    do
      out[size++] = (char)(*at == '\t' ? ' ' : *at);
    while (*at == '\t' && size % 8);
  out[size] = 0;
  text_make_printable(out);
  return number && text[source->offset];
}

static void append_context(struct lister *lister, uint64_t first, uint64_t end) {
  char text[SHOWN_LINE_BYTES];
  for (; first < end && first <= UINT32_MAX && source_line(&lister->source, (uint32_t)first, text);
       first++)
    buffer_printf(lister->out, "%16s%7u%s%s\n", "", (uint32_t)first, *text ? "  " : "", text);
}

static void append_line(struct lister *lister, const struct source_line *line,
                        const struct source_line *before, const struct source_line *after) {
  uint64_t shown_to = before ? (uint64_t)before->number + CONTEXT_LINES + 1 : 1;
  uint64_t first = MAX(shown_to + CONTEXT_LINES, line->number) - CONTEXT_LINES;
  if (!before && line->number)
    buffer_printf(lister->out, "\n   Self    Total   Line  %s%s\n", line->file,
                  !lister->source.text.size ? " (not here; --source-dir DIR finds it)"
                  : lister->source.is_newer ? " (changed since the capture)"
                                            : "");
  if (before && first > shown_to && lister->source.text.size)
    buffer_printf(lister->out, "%23s\n", "...");
  append_context(lister, first, line->number);
  char text[SHOWN_LINE_BYTES];
  buffer_printf(lister->out, "%s%6.1f%%  %6.1f%%", line->number ? "" : "\n",
                percent(lister, line->self), percent(lister, line->total));
  if (!line->number) {
    buffer_append_text(lister->out, "  at no known line\n");
    return;
  }
  bool has_text = source_line(&lister->source, line->number, text) && *text;
  buffer_printf(lister->out, "%7u%s%s\n", line->number, has_text ? "  " : "", has_text ? text : "");
  uint64_t end = (uint64_t)line->number + CONTEXT_LINES + 1;
  append_context(lister, (uint64_t)line->number + 1, after ? MIN(end, after->number) : end);
}

static void add_line(struct lister *lister, json_object *list, const struct source_line *line) {
  struct json_builder *json = &lister->json;
  json_object *row = json_add(json, list, NULL, json_object_new_object());
  char text[SHOWN_LINE_BYTES];
  json_add_text(json, row, "file", line->file);
  json_add_number(json, row, "line", line->number);
  listing_add_weight(json, row, "self", lister->profile, line->self);
  listing_add_weight(json, row, "total", lister->profile, line->total);
  if (source_line(&lister->source, line->number, text))
    json_add_text(json, row, "source", text);
}

static int list_lines(struct lister *lister, const struct ranked_function *row, json_object *json) {
  CLEANUP(source_lines_free) struct source_lines lines = {0};
  if (source_lines_find(&lines, lister->profile, row->frame) < 0)
    return -ENOMEM;
  json_object *list = json ? json_add(&lister->json, json, "lines", json_object_new_array()) : NULL;
  for (size_t i = 0; i < lines.count; i++) {
    const struct source_line *line = &lines.all[i];
    bool is_first = !i || !line[-1].number || strcmp(line[-1].file, line->file) != 0;
    bool is_last = i + 1 == lines.count || strcmp(line[1].file, line->file) != 0;
    if (is_first)
      open_source(lister, line->file);
    lister->has_lines |= line->number != 0;
    if (json)
      add_line(lister, list, line);
    else
      append_line(lister, line, is_first ? NULL : line - 1, is_last ? NULL : line + 1);
  }
  return 0;
}

static int list_function(struct lister *lister, const struct ranked_function *row,
                         json_object *list) {
  json_object *json = list ? json_add(&lister->json, list, NULL, json_object_new_object()) : NULL;
  if (list) {
    listing_add_function(&lister->json, json, &lister->ranking, row);
  } else {
    buffer_printf(lister->out,
                  "\n%.1f%% self, %.1f%% total: ", percent(lister, row->self[SIDE_NEW]),
                  percent(lister, row->total[SIDE_NEW]));
    append_function(lister, row->frame);
  }
  if (list && !json)
    return -ENOMEM;
  return (lister->details->callers_of ? list_calls(lister, row, json) : 0)
             ?: lister->details->lines_of ? list_lines(lister, row, json)
                                          : 0;
}

// Returns how many match, or -ENOMEM.
static int list_matches(struct lister *lister, const char *name, json_object *list) {
  const struct ranking *ranking = &lister->ranking;
  bool is_whole = false;
  for (size_t i = 0; i < ranking->count; i++)
    is_whole |= strcmp(ranking->functions[i].frame->name, name) == 0;
  regex_t pattern;
  bool is_pattern = !is_whole && regcomp(&pattern, name, REG_EXTENDED | REG_NOSUB) == 0;
  int matched = 0, result = 0;
  for (size_t i = 0; result == 0 && i < ranking->count; i++) {
    const char *other = ranking->functions[i].frame->name;
    if ((is_whole
             ? strcmp(other, name) == 0
             : strstr(other, name) || (is_pattern && regexec(&pattern, other, 0, NULL, 0) == 0)) &&
        matched++ < (int)LIMIT_DETAIL_FUNCTIONS)
      result = list_function(lister, &ranking->functions[i], list);
  }
  if (is_pattern)
    regfree(&pattern);
  return result ?: matched;
}

int detail_listing_write(const struct profile *profile, const struct listing_options *options,
                         const struct detail_options *details, struct buffer *out,
                         struct error *error) {
  CLEANUP(lister_free) struct lister lister = {profile, options, details, .out = out};
  int result = ranking_build(&lister.ranking, profile, NULL, error);
  if (result < 0)
    return result;
  ranking_sort_by_total(&lister.ranking);
  json_object *list = NULL;
  if (options->as_json) {
    lister.json.root = json_object_new_object();
    listing_add_summary(&lister.json, lister.json.root, profile);
    list = json_add(&lister.json, lister.json.root, "functions", json_object_new_array());
  } else {
    listing_append_heading(out, "", profile);
  }
  const char *name = details->callers_of ? details->callers_of : details->lines_of;
  int matched = list_matches(&lister, name, list);
  if (!matched)
    return ERROR(error, -ENOENT, "no function with samples matches '%s'; `-n 0` lists them all",
                 name);
  if (matched > 0 && details->lines_of && !lister.has_lines)
    return ERROR(error, -ENOENT,
                 "the profile has no source lines for '%s'; they need debug info, and a format "
                 "that keeps them: .sonde (which --debug-dir names again), .html or pprof",
                 name);
  if (options->as_json)
    listing_append_json(&lister.json, out);
  else if (matched > (int)LIMIT_DETAIL_FUNCTIONS)
    buffer_printf(out, "\n%d more functions match.\n", matched - (int)LIMIT_DETAIL_FUNCTIONS);
  return matched < 0 || out->failed ? ERROR(error, -ENOMEM, "out of memory") : 0;
}
